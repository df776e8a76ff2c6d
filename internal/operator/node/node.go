// Package node finds out what runs on this machine: the API server, and the gateways that it calls.
package node

import (
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// APIServer is the running kube-apiserver. Its paths open from this process.
type APIServer struct {
	Process
	// EncryptionConfig is empty if it encrypts nothing.
	EncryptionConfig string
	// URL reaches this very server.
	URL  string
	Etcd Etcd
}

// Etcd is how the API server reaches its data.
type Etcd struct {
	Endpoints []string
	// Others has the endpoints of each further cluster, with commas between them.
	Others                    []string
	CACert, Cert, Key, Prefix string
}

// FindAPIServer looks for the one kube-apiserver that shares this process's network.
func FindAPIServer() (*APIServer, error) {
	found, err := findProcesses("kube-apiserver")
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0: // This is no control-plane node, or its API server is part of another program.
		return nil, errors.New("no kube-apiserver process runs here")
	case len(found) > 1:
		return nil, fmt.Errorf("%d kube-apiserver processes run here", len(found))
	}
	s, err := parseArgs(found[0].Args)
	if err != nil {
		return nil, fmt.Errorf("read the command line of kube-apiserver: %w", err)
	}
	s.Process = found[0]
	for _, path := range []*string{&s.EncryptionConfig, &s.Etcd.CACert, &s.Etcd.Cert, &s.Etcd.Key} {
		*path = s.Path(*path)
	}
	for i, endpoint := range s.Etcd.Endpoints {
		if socket, ok := strings.CutPrefix(endpoint, "unix://"); ok {
			s.Etcd.Endpoints[i] = "unix://" + s.Path(socket)
		}
	}
	return s, nil
}

// FindEncryptionConfig returns the path of a file that this machine's control plane encrypts by, or "".
func FindEncryptionConfig() string {
	server, err := FindAPIServer()
	if err == nil && server.EncryptionConfig != "" {
		return server.EncryptionConfig
	}
	// These two make a key unasked, and k3s has no kube-apiserver process.
	host := Process{dir: filepath.Join(procRoot(), "1")}
	for _, distribution := range []string{"k3s", "rke2"} {
		path := host.Path("/var/lib/rancher/" + distribution + "/server/cred/encryption-config.json")
		if exists(path) {
			return path
		}
	}
	return ""
}

// FindAEP looks for the one aws-encryption-provider that shares this process's network.
func FindAEP() (Process, error) {
	found, err := findProcesses("aws-encryption-provider")
	switch {
	case err != nil:
		return Process{}, err
	case len(found) != 1:
		return Process{}, fmt.Errorf("%d aws-encryption-provider processes run on this node's network", len(found))
	}
	return found[0], nil
}

func parseArgs(args []string) (*APIServer, error) {
	s := &APIServer{}
	f := pflag.NewFlagSet("kube-apiserver", pflag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.ParseErrorsAllowlist.UnknownFlags = true
	f.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	f.StringVar(&s.EncryptionConfig, "encryption-provider-config", "", "")
	f.StringSliceVar(&s.Etcd.Endpoints, "etcd-servers", nil, "")
	f.StringVar(&s.Etcd.CACert, "etcd-cafile", "", "")
	f.StringVar(&s.Etcd.Cert, "etcd-certfile", "", "")
	f.StringVar(&s.Etcd.Key, "etcd-keyfile", "", "")
	f.StringVar(&s.Etcd.Prefix, "etcd-prefix", "/registry", "")
	overrides := f.StringSlice("etcd-servers-overrides", nil, "")
	host := f.IP("bind-address", net.IPv4zero, "")
	port := f.Int("secure-port", 6443, "")
	if err := f.Parse(args); err != nil {
		return nil, err
	}
	if host.IsUnspecified() {
		*host = net.IPv4(127, 0, 0, 1)
	}
	s.URL = "https://" + net.JoinHostPort(host.String(), strconv.Itoa(*port))
	s.Etcd.Others = otherClusters(s.Etcd.Endpoints, *overrides)
	return s, nil
}

// otherClusters reads overrides of the form group/resource#URL;URL.
func otherClusters(main, overrides []string) (others []string) {
	seen := map[string]bool{strings.Join(main, ","): true}
	for _, override := range overrides {
		_, servers, _ := strings.Cut(override, "#")
		servers = strings.ReplaceAll(servers, ";", ",")
		if !seen[servers] {
			others, seen[servers] = append(others, servers), true
		}
	}
	return others
}
