package plan

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/stages"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/policy"
)

// loadConfig settles on a config that serves every socket in use.
func (p *Plan) loadConfig(l Layout, present *apiv1.EncryptionConfiguration) (err error) {
	o, inUse := p.Options, encryptionfile.Sockets(present)
	switch {
	case l.Config != nil:
		p.Config = l.Config
	case (o.Key == "") == (o.ConfigFile == ""):
		return errors.New("give either --key or --config")
	case o.Key != "":
		p.Config = &config.File{Version: 1, Keyrings: []config.Keyring{p.keyringOfKey(l, present)}}
	case len(o.EncryptionContext) > 0:
		return errors.New("--encryption-context goes with --key; with --config, set encryptionContext in the file")
	default:
		p.Config, err = ReadConfig(o.ConfigFile)
		if err != nil {
			return err
		}
	}
	if l.Hosted {
		p.shareSockets()
	}
	p.Config.HealthAddress = new(p.healthAddress(l))
	if err := p.addDirectories(l); err != nil {
		return err
	}
	if err := cmp.Or(p.checkConfig(), p.checkPaths(inUse), p.checkTakeover(), p.checkDirectories()); err != nil {
		return err
	}
	if !l.Hosted {
		p.noteNeeds()
	}
	p.ConfigFile = File{Name: "config.yaml", Purpose: "the gateway's config; install as " + ConfigPath}
	p.ConfigFile.Data, err = p.Config.Marshal()
	return err
}

// healthAddress keeps a node's port on loopback. A sidecar's must be where the kubelet can probe it.
func (p *Plan) healthAddress(l Layout) string {
	given := *cmp.Or(p.Config.HealthAddress, new(config.DefaultHealthAddress))
	if p.MetricsAddress == "" && l.Hosted && given == config.DefaultHealthAddress {
		p.Notef("The gateway serves health and metrics on port 8083 of the pod's address, where the kubelet probes it.")
		return ":8083"
	}
	return cmp.Or(p.MetricsAddress, given)
}

// ReadConfig reads a gateway's config, and makes its paths absolute.
func ReadConfig(name string) (*config.File, error) {
	name, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	return config.ReadFile(name)
}

// keyringOfKey serves --key. In place of another plugin it writes what that plugin reads, since the
// nodes change one at a time.
func (p *Plan) keyringOfKey(l Layout, present *apiv1.EncryptionConfiguration) config.Keyring {
	aws := &awskms.Config{Key: p.Key, EncryptionContext: p.EncryptionContext}
	k := config.Keyring{
		Listen:   cmp.Or(l.Socket, config.DefaultSocket),
		Terms:    policy.Terms{Format: policy.Envelope},
		Backends: []config.Backend{{Name: "aws", Provider: config.Provider{AWS: aws}}},
	}
	providers := encryptionfile.KMSProviders(present)
	if len(providers) > 0 {
		k.Listen = encryptionfile.Socket(providers[0])
	}
	if len(providers) > 0 && len(p.RunningAEP) == 0 {
		p.Notef("The gateway takes over %q. "+
			"Its key and encryption context must be those of the plugin that it replaces.", k.Listen)
	}
	isForeign := func(c *apiv1.KMSConfiguration) bool { return !strings.HasPrefix(c.Name, Name) }
	if slices.ContainsFunc(providers, isForeign) {
		k.Format = policy.Direct
	}
	k.Format = cmp.Or(policy.Format(p.Format), k.Format)
	if k.Format == policy.Envelope {
		k.RotationPeriod = config.UsualRotationPeriod
	}
	return k
}

// checkTakeover refuses a keyring that has the socket of the running plugin, and not its key.
func (p *Plan) checkTakeover() error {
	for _, old := range p.RunningAEP {
		isOld := func(socket string) bool { return covers(socket, encryptionfile.SocketOf(old.Listen)) }
		i := slices.IndexFunc(p.Sockets(), isOld)
		was := config.Keyring{Backends: []config.Backend{{Provider: config.Provider{AWS: &old.AWS}}}}
		was.Format = policy.Direct
		if i >= 0 && !stages.Reads(p.Config.Keyrings[i], was) {
			return fmt.Errorf("aws-encryption-provider serves %q under the key %q, and no backend there has that key "+
				`with its encryption context and region; give a --config from "kms-gatewayctl init --from-aep"`,
				old.Listen, old.AWS.Key)
		}
	}
	return nil
}

// shareSockets lets the API server connect, whatever its user. What guards a
// sidecar's socket is its volume, which no third container mounts.
func (p *Plan) shareSockets() {
	for i, socket := range p.Sockets() {
		k := &p.Config.Keyrings[i]
		switch {
		case !path.IsAbs(socket):
			p.Notef("Unless kube-apiserver runs as root, allowedUids must list its user for %q.", socket)
		case strings.TrimLeft(cmp.Or(k.SocketMode, "600"), "0") == "600": // The default, if only spelt out.
			k.SocketMode = "0666"
		default:
			p.Notef("The config sets socketMode for %q. It must admit kube-apiserver, which is another user.", socket)
		}
	}
}

func (p *Plan) noteNeeds() {
	for _, need := range p.Config.Needs() {
		p.Notef("The backend %q may keep the cluster from starting: %s. The cure: %s.",
			need.Backend, need.Detail, need.Cure)
	}
}

// checkConfig makes the daemon's own checks, as far as they can be made away from the node.
func (p *Plan) checkConfig() error {
	if slices.ContainsFunc(p.Config.Backends(), func(b config.Backend) bool { return b.PKCS11 != nil }) {
		p.Notef("The config needs the gateway's build with PKCS#11, " +
			"which neither the release's image nor its packages hold.")
	}
	err := p.Config.Check()
	if err == nil {
		return nil
	}
	for _, name := range p.NamedFiles() {
		f, openErr := os.Open(name)
		if openErr == nil {
			_ = f.Close()
		} else if strings.Contains(err.Error(), name) || errors.Is(err, errors.Unwrap(openErr)) {
			p.Notef("The config was checked only in part, since %q cannot be read here.", name)
			return nil
		}
	}
	return errors.New(strings.TrimPrefix(err.Error(), "line 0: "))
}

func (p *Plan) checkPaths(inUse []string) error {
	for _, socket := range inUse {
		if !slices.Contains(p.Sockets(), socket) {
			return fmt.Errorf("the EncryptionConfiguration reads data through %q, which the gateway would not serve; "+
				"give a --config with a keyring that listens there", socket)
		}
	}
	for _, socket := range p.Sockets() {
		if strings.HasPrefix(socket, "@") {
			continue
		}
		if err := CheckPath("the socket", socket); err != nil {
			return err
		}
		if dir := path.Dir(socket); dir == "/" || dir == path.Dir(ConfigPath) {
			return fmt.Errorf("the socket %q needs a directory of its own, such as /var/run/kmsplugin", socket)
		} else if Crowded(dir) {
			p.Notef("The gateway can write to all of %q, where its socket is. Prefer a directory of its own.", dir)
		}
	}
	for _, name := range p.NamedFiles() {
		if err := CheckPath("the file", name); err != nil {
			return err
		}
		p.Notef("The config names %q. Provide it wherever the gateway runs, readable by the gateway's user.", name)
	}
	return nil
}

// NamedFiles lists, sorted, the files that the config's backends read.
func (p *Plan) NamedFiles() []string {
	var names []string
	for _, file := range p.Config.NamedFiles() {
		names = append(names, file.Path)
	}
	slices.Sort(names)
	return slices.Compact(names)
}
