package targets

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// maxContent is the most that Cluster API takes in a file's content.
const maxContent = 10240

// placement is a file, and its path on each machine.
type placement struct {
	path string
	file plan.File
}

// entry makes an item of the object's files. Content that cannot be in the object is added to secret.
func (p placement) entry(secretName string, secret map[string][]byte) fields {
	entry := fields{"path": plan.JSON(p.path), "owner": plan.JSON("root:root"), "permissions": plan.JSON("0600")}
	content := p.file.Data
	// cloud-init takes its input for a Jinja template, and would expand these.
	if regexp.MustCompile(`\{[{%#]`).Match(content) {
		content = base64.StdEncoding.AppendEncode(nil, content)
		set(entry, "encoding", "base64")
	}
	if !p.file.Secret && len(content) <= maxContent {
		set(entry, "content", string(content))
	} else {
		secret[p.file.Name] = content
		set(entry, "contentFrom", map[string]map[string]string{"secret": {"name": secretName, "key": p.file.Name}})
	}
	return entry
}

// secretName changes with the files, since Cluster API replaces no machine when only a Secret changes.
func secretName(owner string, placements []placement) string {
	var all []byte
	for _, p := range placements {
		all = fmt.Appendf(all, "%s\x00%s\x00", p.file.Name, p.file.Data)
	}
	sum := sha256.Sum256(all)
	return fmt.Sprintf("%s-%s-%x", owner, plan.Name, sum[:5])
}

// secretFile holds the Secret that the patch with the same suffix refers to.
func secretFile(suffix string, meta metav1.ObjectMeta, data map[string][]byte) (plan.File, error) {
	secret := corev1.Secret{TypeMeta: typeOf("v1", "Secret"), ObjectMeta: meta, Immutable: new(true), Data: data}
	return plan.YAMLFile("secret"+suffix, applyToManagement+" before patch"+suffix, secret)
}

func entryPath(entry fields) string {
	var name string
	if get(entry, "path", &name) != nil {
		return ""
	}
	return path.Clean(name)
}

// inlineContent is empty for content that is in a Secret, or cannot be decoded.
func inlineContent(entry fields) []byte {
	var content, encoding string
	if cmp.Or(get(entry, "content", &content), get(entry, "encoding", &encoding)) != nil {
		return nil
	}
	var r io.Reader = strings.NewReader(content)
	if strings.HasSuffix(encoding, "base64") {
		r = base64.NewDecoder(base64.StdEncoding, r)
	}
	if strings.HasPrefix(encoding, "gzip") {
		unpacked, err := gzip.NewReader(r)
		if err != nil {
			return nil
		}
		r = unpacked
	}
	const limit = 1 << 20
	data, err := io.ReadAll(io.LimitReader(r, limit))
	if err != nil || len(data) == limit {
		return nil
	}
	return data
}

// checkOtherPlugins refuses to put the gateway beside a static pod or a unit that has its socket.
// It may add to the notes.
func checkOtherPlugins(own []fields, p *plan.Plan) error {
	for _, entry := range own {
		name := entryPath(entry)
		if (path.Dir(name) != manifestsDir && path.Ext(name) != ".service") || name == podPath {
			continue
		}
		content := inlineContent(entry)
		if len(content) == 0 {
			p.Notef("The object does not show the content of %q. "+
				"If it runs a KMS plugin on the gateway's socket, remove it from this copy of --cluster.", name)
		}
		for _, socket := range p.Sockets() {
			if mayListen(string(content), socket) {
				return fmt.Errorf("%q uses the gateway's socket %q; remove it from files in this copy "+
					"of --cluster, and each new machine has the gateway in its place", name, socket)
			}
		}
	}
	return nil
}

// mayListen reports whether a pod or a unit names socket, or names no other socket where it would have that one.
func mayListen(content, socket string) bool {
	short := strings.NewReplacer("/var/run", "/run")
	content, socket = short.Replace(content), short.Replace(socket)
	dir := regexp.QuoteMeta(path.Dir(socket))
	hasDir := path.IsAbs(socket) && regexp.MustCompile(dir+`/?([^\w./-]|$)`).MatchString(content)
	hasOther := regexp.MustCompile(dir + `/[\w.-]`).MatchString(content)
	byDefault := socket == "/run/kmsplugin/socket.sock" &&
		strings.Contains(content, "aws-encryption-provider") && !strings.Contains(content, "-listen")
	return strings.Contains(content, socket) || (hasDir && !hasOther) || byDefault
}

// checkPresentEncryption keeps the patches from replacing providers that the steps lack. It may add to the notes.
func checkPresentEncryption(own []fields, at string, p *plan.Plan) error {
	var present []byte
	for _, entry := range own {
		if entryPath(entry) == at {
			present = inlineContent(entry)
		}
	}
	if p.EncryptionConfigFile == "" {
		if len(present) > 0 {
			return fmt.Errorf("the object has a file at %q already; give its content as --encryption-config", at)
		}
		return nil
	}
	if len(present) == 0 {
		p.Notef("The object does not show the content of %q, so --encryption-config "+
			"was not compared with it. The patches write that file; no command or image may write it again.", at)
		return nil
	}
	given, err := encryptionfile.Read(p.EncryptionConfigFile)
	if err != nil {
		return err
	}
	want, wantErr := yaml.YAMLToJSON(present)
	got, gotErr := yaml.YAMLToJSON(given.Text)
	if wantErr != nil || gotErr != nil || !bytes.Equal(got, want) {
		return fmt.Errorf("--encryption-config differs from the object's file %q; "+
			"give that file's content, so that the cluster's data stays readable", at)
	}
	return nil
}

// followControlPlane is plan.Follow for the config among a KubeadmControlPlane's files.
func followControlPlane(own []fields, p *plan.Plan) ([]plan.File, error) {
	var present *config.File
	for _, entry := range own {
		if entryPath(entry) != plan.ConfigPath {
			continue
		}
		var err error
		present, err = config.Parse(inlineContent(entry), path.Dir(plan.ConfigPath))
		if err != nil {
			return nil, fmt.Errorf("--cluster does not show the present keys in %q: %w; "+
				"in this copy, give that entry the file's text as its content", plan.ConfigPath, err)
		}
	}
	if present == nil && slices.ContainsFunc(own, func(entry fields) bool { return entryPath(entry) == podPath }) {
		return nil, fmt.Errorf("--cluster has the gateway's pod, but does not show its keys; "+
			"in this copy, add the machines' %q to files", plan.ConfigPath)
	}
	return p.Follow(present)
}
