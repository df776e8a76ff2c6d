package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// ConfigPath is where the gateway's config is installed. Its directory is mounted.
const ConfigPath = "/etc/kms-gateway/config.yaml"

// Layout is where a target keeps things unless the user's files say otherwise.
type Layout struct {
	// Socket is served for a bare key. By default /var/run/kmsplugin/socket.sock.
	Socket string
	// Hosted says that the gateway is a sidecar, in another cluster than the one that it guards.
	Hosted bool
	// Config, if set, stands in for Options.Key and Options.ConfigFile.
	Config *config.File
	// Encryption, if set, stands in for the content of Options.EncryptionConfigFile.
	Encryption []byte
	// Endpoint, if set, says where each present KMS provider is to point.
	Endpoint func(provider, endpoint string) string
}

// Plan is checked options, with all that follows from them.
type Plan struct {
	Options
	// Draft starts with notes alone. The target adds its files.
	Draft
	// Config has its health address set, and absolute paths.
	Config *config.File
	// ConfigFile is Config as text, to be installed at ConfigPath.
	ConfigFile File
	// Steps are the EncryptionConfigurations to roll out, in order: read-first
	// and write-first, or one alone if the gateway's provider writes already.
	Steps []File
	// final is the last of Steps, which has every provider.
	final *apiv1.EncryptionConfiguration
}

// New checks the options and reads the files that they name.
func New(o Options, l Layout) (*Plan, error) {
	o.KMSVersion = cmp.Or(o.KMSVersion, "v2")
	if err := cmp.Or(o.check(), o.EncryptionUnknown); err != nil {
		return nil, err
	}
	p := &Plan{Options: o}
	present, err := ReadEncryption(o.EncryptionConfigFile, l)
	if err != nil {
		return nil, err
	}
	if err := p.loadConfig(l, present); err != nil {
		return nil, err
	}
	return p, p.planSteps(present)
}

func (o Options) check() error {
	if o.KMSVersion != "v1" && o.KMSVersion != "v2" {
		return fmt.Errorf("--kms-version is v1 or v2, not %q", o.KMSVersion)
	}
	if o.Format != "" && (o.Key == "" || (o.Format != "envelope" && o.Format != "direct")) {
		return errors.New("--format is envelope or direct, and goes with --key; in a config file, set format")
	}
	if len(o.Encrypt) > 0 && o.EncryptionConfigFile != "" {
		return errors.New("--encrypt is for a cluster that encrypts nothing yet; " +
			"add the resources to the present EncryptionConfiguration, with identity among their providers")
	}
	if o.OTLPEndpoint != "" {
		u, err := url.Parse(o.OTLPEndpoint)
		if err != nil || u.Host == "" || u.User != nil || strings.ContainsFunc(o.OTLPEndpoint, unicode.IsControl) ||
			(u.Scheme != "http" && u.Scheme != "https") {
			return errors.New("--otlp-endpoint must be a URL with no user name, such as http://127.0.0.1:4318")
		}
	}
	for _, role := range o.RoleARNs {
		if !IsIAM(role, "role") {
			return fmt.Errorf("--role-arn %q must be a role's ARN, such as arn:aws:iam::111122223333:role/NAME; "+
				"an instance profile's name need not be its role's", role)
		}
	}
	return nil
}

// CheckImage refuses what cannot be an image's name.
func CheckImage(image string) error {
	if !regexp.MustCompile(`^[a-zA-Z0-9\[][\w.:/@\[\]-]*$`).MatchString(image) {
		return fmt.Errorf("--image must name the gateway's image, as in REGISTRY/kms-gateway:TAG, not %q", image)
	}
	return nil
}

// IsIAM reports whether s is the ARN of one IAM resource of a kind, such as "role".
func IsIAM(s, kind string) bool {
	m := regexp.MustCompile(`^arn:aws[a-z-]*:iam::(\d{12}|aws):([a-z-]+)/[\w+=,.@/-]*[\w+=,.@-]$`).FindStringSubmatch(s)
	return m != nil && m[2] == kind && (m[1] != "aws" || kind == "policy")
}

// Sockets lists each keyring's socket, as a path or as @name.
func Sockets(file *config.File) (sockets []string) {
	for _, k := range file.Keyrings {
		sockets = append(sockets, encryptionfile.SocketOf(k.Listen))
	}
	return sockets
}

// Sockets lists those of Config.
func (p *Plan) Sockets() []string { return Sockets(p.Config) }

// SocketDirs lists the directories that the gateway and the API server share.
func (p *Plan) SocketDirs() (dirs []string) {
	for _, socket := range p.Sockets() {
		if dir := path.Dir(socket); path.IsAbs(socket) && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// CheckPath refuses what a mount or a unit cannot name.
func CheckPath(what, name string) error {
	if !path.IsAbs(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) || r == ':' }) {
		return fmt.Errorf("%s %q must be an absolute path with no colon or control character", what, name)
	}
	return nil
}
