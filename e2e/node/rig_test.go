//go:build e2enode

package node_test

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const maxNodes = 9

// rig is the network of one cluster: a bridge that leads nowhere, with AWS and a load balancer on it.
//
// Its own shell is the operator's machine. That has the cluster's kubeconfig, and ssh and scp reach root@nodeN.
// It shares this machine's files, so its scripts write only below Dir.
type rig struct {
	shell
	// Dir is where every script starts, on a node too.
	Dir string
	// AWS serves every container and script, which start as fakeaws.NodeRole. Key is a key there.
	AWS *fakeaws.Server
	Key fakeaws.Key

	id int
	// recipient is the public half of the escrow key, once a story has made one.
	recipient string
	// awsEnv is for containers. Scripts reach awsPorts on loopback, the only place where doctor accepts plain HTTP.
	awsEnv, awsPorts []string
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{id: claimRigID(t)}
	r.Dir = r.path("operator")
	testbed.Must(t, os.Mkdir(r.Dir, 0o750))
	r.shell = shell{t: t, dir: r.Dir, env: []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + r.Dir, "RIG=" + r.path(), "KUBECONFIG=" + r.path("admin.conf"),
		toolsEnv + "=" + os.Getenv(toolsEnv),
	}}
	// A bridge without an address of its own takes a port's, and loses it when that node stops.
	r.Sh(fmt.Sprintf(`ip link add br%[1]d address 02:00:00:00:%02[1]x:01 type bridge
		ip addr add %[2]s/24 dev br%[1]d
		ip link set br%[1]d up`, r.id, r.Address()))
	var apiServers []string
	for number := 1; number <= maxNodes; number++ {
		r.Sh("ip route add " + r.podRange(number) + " via " + r.nodeAddress(number))
		apiServers = append(apiServers, r.nodeAddress(number)+":6443")
	}
	r.relay("6443", apiServers...)
	r.startAWS()
	return r
}

func claimRigID(t *testing.T) int {
	for id := 1; ; id++ {
		err := os.Mkdir(workPath(strconv.Itoa(id)), 0o750)
		if !errors.Is(err, fs.ErrExist) {
			testbed.Must(t, err)
			return id
		}
	}
}

func (r *rig) path(names ...string) string {
	return workPath(strconv.Itoa(r.id), filepath.Join(names...))
}

// Address is the operator's machine's, and the load balancer's.
func (r *rig) Address() string { return fmt.Sprintf("10.77.%d.1", r.id) }

func (r *rig) nodeAddress(number int) string { return fmt.Sprintf("10.77.%d.%d", r.id, 10+number) }

func (r *rig) podRange(number int) string { return fmt.Sprintf("10.%d.%d.0/24", 128+r.id, number) }

func (r *rig) startAWS() {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(r.t, err)
	r.t.Cleanup(aws.Close)
	r.AWS, r.Key = aws, aws.CreateKey(fakeaws.KeySpec{})
	for _, service := range []fakeaws.Service{fakeaws.KMS, fakeaws.STS, fakeaws.Metadata} {
		r.ExposeOnLoopback(aws.URL(service))
	}
	for _, variable := range aws.Env() {
		r.awsEnv = append(r.awsEnv, strings.ReplaceAll(variable, "127.0.0.1", r.Address()))
	}
	r.env = append(r.env, aws.Env()...)
}

// Expose lets nodes and pods reach a server on the test's loopback, and returns the URL for them.
func (r *rig) Expose(loopbackURL string) string {
	r.t.Helper()
	u, err := url.Parse(loopbackURL)
	testbed.Must(r.t, err)
	r.relay(u.Port(), u.Host)
	u.Host = net.JoinHostPort(r.Address(), u.Port())
	return u.String()
}

// ExposeOnLoopback is Expose, and also makes the URL itself work on the nodes that boot afterwards.
func (r *rig) ExposeOnLoopback(loopbackURL string) {
	r.t.Helper()
	exposed := r.Expose(loopbackURL)
	r.awsPorts = append(r.awsPorts, exposed[strings.LastIndex(exposed, ":")+1:])
}

// relay passes each connection to a port of the bridge on to the first target that accepts it.
func (r *rig) relay(port string, targets ...string) {
	listener, err := net.Listen("tcp", net.JoinHostPort(r.Address(), port))
	testbed.Must(r.t, err)
	r.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(client, targets)
		}
	}()
}

func forward(client net.Conn, targets []string) {
	defer client.Close()
	for _, target := range targets {
		server, err := net.DialTimeout("tcp", target, 250*time.Millisecond)
		if err != nil {
			continue
		}
		go func() {
			_, _ = io.Copy(server, client)
			_ = server.Close()
		}()
		_, _ = io.Copy(client, server)
		return
	}
}

// Write saves a file below Dir.
func (r *rig) Write(name, text string) {
	r.t.Helper()
	writeFile(r.t, filepath.Join(r.Dir, name), text)
}

//nolint:gosec // Pods of other users read some of these files.
func writeFile(t *testing.T, path, text string) {
	t.Helper()
	testbed.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	testbed.Must(t, os.WriteFile(path, []byte(text), 0o644))
}
