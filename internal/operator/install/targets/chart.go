package targets

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"text/template"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// chartValues is the part of the chart's values.yaml that describes the workloads.
type chartValues struct {
	Image            string `json:"image"`
	Namespace        string `json:"namespace"`
	CreateNamespace  bool   `json:"createNamespace"`
	Socket           string `json:"socket"`
	EncryptionConfig string `json:"encryptionConfig"`
	NodeServer       string `json:"nodeServer"`
	Server           string `json:"server"`
	Rewrap           struct {
		Enabled    bool     `json:"enabled"`
		Resources  []string `json:"resources"`
		Settle     string   `json:"settle"`
		APIServers int      `json:"apiServers"`
	} `json:"rewrap"`
}

func defaultValues(chart fs.FS) (values chartValues, err error) {
	text, err := fs.ReadFile(chart, "chart/values.yaml")
	if err != nil {
		return values, err
	}
	err = yaml.Unmarshal(text, &values)
	return values, err
}

// helmFunctions are those of Helm's that the workloads' templates use, for text only.
func helmFunctions() template.FuncMap {
	return template.FuncMap{
		"dir":       path.Dir,
		"hasPrefix": func(prefix, text string) bool { return strings.HasPrefix(text, prefix) },
		"replace":   func(old, with, text string) string { return strings.ReplaceAll(text, old, with) },
		"regexReplaceAll": func(pattern, text, with string) string {
			return regexp.MustCompile(pattern).ReplaceAllString(text, with)
		},
		"toJson": func(text string) (string, error) {
			quoted, err := json.Marshal(text)
			return string(quoted), err
		},
		"dict": func(pairs ...string) map[string]string {
			dict := map[string]string{}
			for pair := range slices.Chunk(pairs, 2) {
				dict[pair[0]] = pair[1]
			}
			return dict
		},
	}
}

// renderChart returns a file for each object, named so that they sort in the order of their use.
func renderChart(chart fs.FS, values chartValues) ([]plan.File, error) {
	templates, err := template.New("").Option("missingkey=error").Funcs(helmFunctions()).
		ParseFS(chart, "chart/templates/*")
	if err != nil {
		return nil, err
	}
	// Templates know the values by their keys in values.yaml.
	encoded, err := json.Marshal(values)
	if err != nil {
		return nil, err
	}
	var top struct{ Values map[string]any }
	if err := json.Unmarshal(encoded, &top.Values); err != nil {
		return nil, err
	}
	var text strings.Builder
	for _, name := range []string{"namespace.yaml", "agent.yaml", "rewrapper.yaml"} {
		if err := templates.ExecuteTemplate(&text, name, top); err != nil {
			return nil, err
		}
	}
	var b bundle
	for i, document := range strings.Split(text.String(), "\n---\n")[1:] {
		b.add(objectFile(i+1, []byte(document+"\n")))
	}
	return b.Files, b.err
}

func objectFile(number int, document []byte) (plan.File, error) {
	var object metav1.PartialObjectMetadata
	if err := yaml.Unmarshal(document, &object); err != nil {
		return plan.File{}, err
	}
	// This leaves the layout of the other targets' files, and no comments.
	tidy, err := yaml.JSONToYAML(document)
	return plan.File{
		Name:    fmt.Sprintf("agent-%02d-%s.yaml", number, strings.ToLower(object.Kind)),
		Purpose: "the " + object.Kind + " " + path.Join(object.Namespace, object.Name),
		Data:    tidy,
	}, err
}
