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

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/policy"
)

// loadConfig settles on a config that serves every socket in use.
func (p *Plan) loadConfig(l Layout, inUse []string) (err error) {
	o := p.Options
	switch {
	case l.Config != nil:
		p.Config = l.Config
	case (o.Key == "") == (o.ConfigFile == ""):
		return errors.New("give either --key or --config")
	case o.Key != "":
		socket := cmp.Or(l.Socket, "/var/run/kmsplugin/socket.sock")
		if len(inUse) > 0 {
			socket = inUse[0]
			p.notef("The gateway takes over %q. "+
				"Its key and encryption context must be those of the plugin that it replaces.", socket)
		}
		p.Config = &config.File{
			Version: 1,
			Keyrings: []config.Keyring{{Listen: socket, Terms: policy.Terms{Format: policy.Direct}, Backends: []config.Backend{{
				Name:     "aws",
				Provider: config.Provider{AWS: &awskms.Config{Key: o.Key, EncryptionContext: o.EncryptionContext}},
			}}}},
		}
	case len(o.EncryptionContext) > 0:
		return errors.New("--encryption-context goes with --key; with --config, set encryptionContext in the file")
	default:
		name, err := filepath.Abs(o.ConfigFile)
		if err != nil {
			return err
		}
		p.Config, err = config.ReadFile(name)
		if err != nil {
			return err
		}
	}
	if o.MetricsAddress != "" || p.Config.HealthAddress == nil {
		p.Config.HealthAddress = new(cmp.Or(o.MetricsAddress, l.HealthAddress, "127.0.0.1:8083"))
	}
	if l.Hosted {
		p.shareSockets()
	}
	if err := p.addDirectories(l); err != nil {
		return err
	}
	if err := cmp.Or(p.checkConfig(), p.checkPaths(inUse), p.checkDirectories()); err != nil {
		return err
	}
	if !l.Hosted {
		p.noteNeeds()
	}
	p.ConfigFile = File{Name: "config.yaml", Purpose: "the gateway's config; install as " + p.ConfigPath}
	p.ConfigFile.Data, err = p.Config.Marshal()
	return err
}

// shareSockets lets the API server connect, whatever its user. What guards a
// sidecar's socket is its volume, which no third container mounts.
func (p *Plan) shareSockets() {
	for i, socket := range p.Sockets() {
		k := &p.Config.Keyrings[i]
		switch {
		case !path.IsAbs(socket):
			p.notef("Unless kube-apiserver runs as root, allowedUids must list its user for %q.", socket)
		case k.SocketMode == "":
			k.SocketMode = "0666"
		default:
			p.notef("The config sets socketMode for %q. It must admit kube-apiserver, which is another user.", socket)
		}
	}
}

func (p *Plan) noteNeeds() {
	for _, need := range p.Config.Needs() {
		p.notef("The backend %q may keep the cluster from starting: %s. The cure: %s.",
			need.Backend, need.Detail, need.Cure)
	}
}

// checkConfig makes the daemon's own checks, as far as they can be made away from the node.
func (p *Plan) checkConfig() error {
	if slices.ContainsFunc(p.Config.Keyrings, func(k config.Keyring) bool {
		return slices.ContainsFunc(k.Backends, func(b config.Backend) bool { return b.PKCS11 != nil })
	}) {
		p.notef("The config needs the gateway's build with PKCS#11, " +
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
			p.notef("The config was checked only in part, since %q cannot be read here.", name)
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
		if dir := path.Dir(socket); dir == "/" || dir == path.Dir(p.ConfigPath) {
			return fmt.Errorf("the socket %q needs a directory of its own, such as /var/run/kmsplugin", socket)
		} else if Crowded(dir) {
			p.notef("The gateway can write to all of %q, where its socket is. Prefer a directory of its own.", dir)
		}
	}
	for _, name := range p.NamedFiles() {
		if err := CheckPath("the file", name); err != nil {
			return err
		}
		p.notef("The config names %q. Provide it wherever the gateway runs, readable by the gateway's user.", name)
	}
	return nil
}

// NamedFiles lists, sorted, the files that the config's backends read.
func (p *Plan) NamedFiles() []string {
	var names []string
	for _, file := range p.Config.NamedFiles() {
		names = append(names, path.Clean(file.Path))
	}
	slices.Sort(names)
	return slices.Compact(names)
}
