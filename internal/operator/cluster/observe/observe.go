// Package observe watches one node's gateway and API server, and sums them up in a report.
package observe

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

const callLimit = 10 * time.Second

var errNoFile = errors.New(`its agent has no --encryption-config; run "manifests agent" again`)

// Node is one gateway and the API server beside it.
type Node struct {
	// Socket is the gateway's, and Endpoint that socket as the API server sees it, if that is known.
	Socket, Endpoint string
	// EncryptionConfig may be empty. What the server encrypts is then unknown.
	EncryptionConfig string
	Server           *rest.RESTClient
	// Started is when the server's process began, if that is known without its /metrics.
	Started time.Time

	mu   sync.Mutex
	seen Observations
}

// LookAtGateway also reads the EncryptionConfiguration. It calls no API server, and reports whether
// that and the peers need a new look.
func (n *Node) LookAtGateway(ctx context.Context) (changed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	status, err := admin.GetStatus(ctx, n.Socket)
	file, fileErr := (*encryptionfile.File)(nil), errNoFile
	if n.EncryptionConfig != "" {
		file, fileErr = encryptionfile.Read(n.EncryptionConfig)
	}
	isOurs := func(socket string) bool {
		listen := encryptionfile.SocketOf(status.GetListen())
		return socket == n.Endpoint || isSameSocket(socket, n.Socket) || isSameSocket(socket, listen)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	changed = n.seen.NoteGateway(status, err)
	return n.seen.NoteFile(file, fileErr, isOurs) || changed, err
}

func isSameSocket(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	if errA == nil && errB == nil {
		return os.SameFile(first, second)
	}
	return strings.TrimPrefix(a, "/var") == strings.TrimPrefix(b, "/var") // /var/run leads to /run.
}

// LookAtHealth has the API server ask its plugin, if it has not for 20 s. Under KMS v1 nothing else does.
// It waits for a poll in progress, which shows in /metrics before the key is in use.
func (n *Node) LookAtHealth(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	body, err := n.Server.Get().AbsPath("/readyz").SetHeader("Accept", "*/*").DoRaw(ctx)
	var failing []string
	for line := range strings.Lines(string(body)) {
		if check, ok := strings.CutPrefix(line, "[-]"); ok {
			failing = append(failing, strings.TrimSpace(check))
		}
	}
	if len(failing) > 0 {
		err = fmt.Errorf("/readyz says %s", strings.Join(failing, "; "))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.seen.NoteHealth(err)
}

// LookAtMetrics reads the API server's /metrics.
func (n *Node) LookAtMetrics(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	at := time.Now()
	view, err := servermetrics.Read(ctx, n.Server)
	n.mu.Lock()
	defer n.mu.Unlock()
	if apierrors.IsForbidden(err) && !n.Started.IsZero() {
		n.seen.started, n.seen.viewErr = n.Started, nil // The process stands in for /metrics that are closed.
	} else {
		n.seen.NoteMetrics(at, node.StartOf(view), view, err)
	}
	return err
}

// Recall takes what a gateway that has restarted does not know from the node's former report.
func (n *Node) Recall(former cluster.Report) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.seen.status.GetCallers().GetSeeds() == 0 {
		n.seen.seedHeader, n.seen.seedKey = former.Gateway.SeedHeader, former.Gateway.SeedKey
	}
}

// Report sums up the latest looks.
func (n *Node) Report() cluster.Report {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.seen.Report(time.Now())
}
