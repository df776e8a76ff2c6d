package deploy_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	validator "github.com/google/jsonschema-go/jsonschema"
	"github.com/invopop/jsonschema"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/deploy"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// scalarSchema follows the loader, to which a value is the same quoted or bare.
func scalarSchema(t reflect.Type) *jsonschema.Schema {
	of := func(pattern string, types ...string) *jsonschema.Schema {
		return &jsonschema.Schema{Pattern: pattern, Extras: map[string]any{"type": types}}
	}
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Duration]():
		s := of(`^(0|([0-9.]+(ns|us|µs|ms|s|m|h|d))+)$`, "string", "integer")
		s.Minimum, s.Maximum = "0", "0"
		return s
	case zero.CanInt(), zero.CanUint():
		s := of(`^[0-9]+$`, "integer", "string")
		s.Minimum = "0"
		return s
	case t.Kind() == reflect.Bool:
		return of(`^(true|True|TRUE|[Yy]es|YES|[Oo]n|ON|false|False|FALSE|[Nn]o|NO|[Oo]ff|OFF)$`, "boolean", "string")
	case t.Kind() == reflect.String:
		return of("", "string", "number", "boolean")
	}
	return nil
}

// allowNull lets a map or a list that requires nothing be left without a value.
func allowNull(s *jsonschema.Schema) {
	if (s.Type == "object" || s.Type == "array") && s.Required == nil && s.MinItems == nil {
		s.Type, s.Extras = "", map[string]any{"type": []string{s.Type, "null"}}
	}
	if s.Items != nil {
		allowNull(s.Items)
	}
	if s.Properties != nil {
		for property := range s.Properties.ValuesFromOldest() {
			allowNull(property)
		}
	}
}

// generateSchema takes the keys from the config's types, and adds the rules that types cannot state.
func generateSchema() *jsonschema.Schema {
	reflector := jsonschema.Reflector{
		FieldNameTag: "yaml", Mapper: scalarSchema,
		Anonymous: true, DoNotReference: true, RequiredFromJSONSchemaTags: true,
	}
	root := reflector.Reflect(config.File{})
	root.Title = "kms-gateway config"
	root.Description = `Generated from the config's types. "kms-gatewayctl validate" checks more.`
	root.Required = []string{"version", "keyrings"}
	root.PatternProperties = map[string]*jsonschema.Schema{"^x-": jsonschema.TrueSchema}
	root.Properties.Value("version").Enum = []any{1, "1"}

	keyrings := root.Properties.Value("keyrings")
	keyring := keyrings.Items
	keyring.Required = []string{"listen", "backends"}
	keyring.Properties.Value("format").Enum = []any{"envelope", "direct"}
	keyring.Properties.Value("statusVersion").Enum = []any{"v2beta1", "v2"}

	backends := keyring.Properties.Value("backends")
	keyrings.MinItems, backends.MinItems = new(uint64(1)), new(uint64(1))
	backend := backends.Items
	backend.Required = []string{"name"}
	backend.Properties.Value("onAccessDenied").Enum = []any{"exit", "wait", "failover"}
	for field := range reflect.TypeFor[config.Provider]().Fields() {
		kind, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		backend.OneOf = append(backend.OneOf, &jsonschema.Schema{Required: []string{kind}})
		settings := backend.Properties.Value(kind)
		for _, key := range []string{"address", "key", "keyFile", "recipient", "socket", "moduleFile", "pinFile"} {
			if settings.Properties.Value(key) != nil {
				settings.Required = append(settings.Required, key)
			}
		}
	}
	allowNull(root)
	return root
}

func TestSchemaIsCurrent(t *testing.T) {
	t.Parallel()
	text, err := json.MarshalIndent(generateSchema(), "", "  ")
	testbed.Must(t, err)
	text = append(text, '\n')
	if os.Getenv("UPDATE_SCHEMA") != "" {
		testbed.Must(t, os.WriteFile("config.schema.json", text, 0o600))
	} else if string(text) != deploy.ConfigSchema() {
		t.Error("the config's types have changed; run: UPDATE_SCHEMA=1 go test ./deploy -run SchemaIsCurrent")
	}
}

func schemaFault(t *testing.T, text string) error {
	t.Helper()
	var schema validator.Schema
	testbed.Must(t, json.Unmarshal([]byte(deploy.ConfigSchema()), &schema))
	resolved, err := schema.Resolve(nil)
	testbed.Must(t, err)
	var document any
	testbed.Must(t, yaml.Unmarshal([]byte(text), &document))
	return resolved.Validate(document)
}

func TestSchemaAcceptsTheDocsExamples(t *testing.T) {
	t.Parallel()
	var pages []string
	testbed.Must(t, filepath.WalkDir("../docs", func(path string, _ os.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			pages = append(pages, path)
		}
		return err
	}))
	const keyring = "version: 1\nkeyrings:\n- listen: /s\n"
	// An example may start at any of these depths.
	surroundings := map[string]string{
		"version: 1": "", "keyrings:": "version: 1\n", "backends:": keyring, "- name:": keyring + "  backends:\n",
	}
	checked := 0
	for _, page := range pages {
		text, err := os.ReadFile(page)
		testbed.Must(t, err)
		for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
			for start := range surroundings {
				example := block[1]
				if !strings.HasPrefix(example, start) {
					continue
				}
				if strings.HasPrefix(surroundings[start], keyring) {
					example = "  " + strings.ReplaceAll(example, "\n", "\n  ")
				}
				checked++
				if err := schemaFault(t, surroundings[start]+example); err != nil {
					t.Errorf("%s: %v in:\n%s", page, err, example)
				}
			}
		}
	}
	if checked < 5 {
		t.Errorf("only %d examples were found", checked)
	}
}

func TestSchemaAgreesWithTheLoader(t *testing.T) {
	t.Parallel()
	const sound = "{version: 1, keyrings: [{listen: /s, backends: [{name: a, aws: {key: k}}]}]}"
	for _, c := range []struct {
		from, to string
		good     bool
	}{
		{"version: 1", "version: '1', x-anchors: [a], accessDeniedGrace: 0", true},
		{"/s", "/s, socketMode: 660, minBackends: '1', outageLease: 1h30m, allowedUids: null", true},
		{"key: k", "key: k, encryptionContext: {a: 1, b: true}", true},
		{"version: 1", "version: 2", false},
		{"version: 1,", "", false},
		{"listen", "lisen", false},
		{"/s", "/s, outageLease: 24", false},
		{"/s", "/s, outageLease: 1w", false},
		{"/s", "/s, outageLease: 1d, rotationPeriod: 60d", true},
		{"/s", "/s, format: other", false},
		{"/s", "/s, allowedUids: [-1]", false},
		{"name: a", "name: a, onAccessDenied: stay", false},
		{"name: a", "name: a, decryptOnly: maybe", false},
		{"name: a", "name: a, local: {keyFile: f}", false},
		{", aws: {key: k}", "", false},
		{"key: k", "region: r", false},
		{"key: k", "key: k, regoin: r", false},
	} {
		text := strings.Replace(sound, c.from, c.to, 1)
		f, err := config.Parse([]byte(text), "/")
		if err == nil {
			_, _, err = f.Review()
		}
		if fault := schemaFault(t, text); (fault == nil) != c.good || (err == nil) != c.good {
			t.Errorf("%s: the schema says %v, and the loader %v", text, fault, err)
		}
	}
}
