package node

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

const statusLimit = 10 * time.Second

// Plugin is what listens on a socket of the EncryptionConfiguration.
type Plugin struct {
	// Endpoint is the socket as the file names it, and Socket as it opens from this process.
	Endpoint, Socket string
	// Status is nil unless a gateway answers there, and then Err says why.
	Status admin.Status
	Err    error
}

// Plugins asks each socket of the server's file, once.
func (s *APIServer) Plugins(ctx context.Context, file *encryptionfile.File) (plugins []Plugin) {
	sockets := encryptionfile.Sockets(file.EncryptionConfiguration)
	for _, endpoint := range slices.Compact(slices.Sorted(slices.Values(sockets))) {
		p := Plugin{Endpoint: endpoint, Socket: s.Path(endpoint)}
		ctx, cancel := context.WithTimeout(ctx, statusLimit)
		p.Status, p.Err = admin.GetStatus(ctx, p.Socket)
		cancel()
		plugins = append(plugins, p)
	}
	return plugins
}

// Process returns the program that listens.
func (p Plugin) Process(ctx context.Context) (Process, error) {
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: p.Socket})
	if err != nil {
		return Process{}, err
	}
	defer conn.Close()
	pid, err := peerPID(conn)
	if err != nil {
		return Process{}, err
	}
	return inspect(procfs.DefaultMountPoint, pid)
}

// ConfigFile returns the file that a gateway runs, or "" if it runs from flags.
func (p Plugin) ConfigFile(gateway Process) (string, error) {
	name := p.Status.GetConfigFile()
	if name == "" && p.Status.GetConfigHash() != "" {
		return "", fmt.Errorf("the gateway on %s is too old to name its config file", p.Socket)
	}
	path := gateway.Path(name)
	if path != "" && !trusted(path) {
		return "", fmt.Errorf("the gateway's config file %s is not root's or yours, and may name code to run", path)
	}
	return path, nil
}

// CloudEnvironment returns the variables that tell the process's cloud SDKs where to go and as whom.
// It leaves out one that names another user's file, which may name code to run.
func (p Process) CloudEnvironment() map[string]string {
	data, _ := os.ReadFile(filepath.Join(p.dir, "environ")) // Without them, a backend says what it lacks.
	variables := map[string]string{}
	for entry := range strings.SplitSeq(string(data), "\x00") {
		name, value, _ := strings.Cut(entry, "=")
		vendor, _, _ := strings.Cut(strings.ToUpper(name), "_")
		if !slices.Contains([]string{"AWS", "VAULT", "AZURE", "GOOGLE", "GCE", "HTTP", "HTTPS", "NO"}, vendor) {
			continue
		}
		isFile := strings.HasSuffix(name, "_FILE") || strings.HasSuffix(name, "_CREDENTIALS")
		switch {
		case strings.Contains(name, "EXECUTABLES"):
		case isFile && trusted(p.Path(value)):
			variables[name] = p.Path(value)
		case !isFile:
			variables[name] = value
		}
	}
	return variables
}

func trusted(path string) bool {
	info, err := os.Stat(path)
	if err != nil {
		return false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && (stat.Uid == 0 || int(stat.Uid) == os.Geteuid())
}
