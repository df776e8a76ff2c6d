//go:build e2e

package e2e_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	// fleetPatience has room for several of an API server's Status polls on a busy machine.
	fleetPatience = 3 * time.Minute
	fleetSettle   = 2 * time.Second
	stateName     = "state"
	tokenName     = "token"
	operatorName  = "operator"
)

// fleet is a control plane of several members on one etcd, and its operator.
type fleet struct {
	t       *testing.T
	version string
	format  string
	// rotationPeriod is "" for none.
	rotationPeriod string
	// resources is the list in each EncryptionConfiguration.
	resources string
	// serverFlags go to each API server, and countFlags to whatever counts them.
	serverFlags, countFlags []string

	aws *fakeaws.Server
	// vault is nil in a fleet that needs none.
	vault   *testbed.Vault
	etcd    *etcd
	members []*member
	traffic fleetTraffic

	// desk is the operator's folder. It has the latest config, which members may not have yet.
	desk       string
	config     []byte
	configHash string
	rewrappers []*testbed.Process
}

func newFleet(t *testing.T, version string, vault *testbed.Vault) *fleet {
	t.Helper()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	f := &fleet{t: t, version: version, resources: "secrets", aws: aws, vault: vault, etcd: startEtcd(t)}
	f.desk = f.folderFor(operatorName)
	return f
}

// start brings members into service, with their agents and some Secrets.
func (f *fleet) start(names ...string) {
	f.t.Helper()
	for _, name := range names {
		f.join(name)
	}
	f.members[0].api.makeRoomForReports()
	for i := range 60 {
		testbed.Must(f.t, f.traffic.create(f.members[i%len(names)], fmt.Sprintf("old-%02d", i)))
	}
	for _, m := range f.members {
		m.startAgent()
		f.sendTraffic(m)
	}
}

func (a *apiServer) makeRoomForReports() {
	a.t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: cluster.DefaultNamespace}}
	_, err := a.core.Namespaces().Create(a.t.Context(), namespace, metav1.CreateOptions{})
	testbed.Must(a.t, err)
}

func configIn(dir string) string { return filepath.Join(dir, "config.yaml") }

// folderFor makes a folder with a Vault token, whose policy has that name.
func (f *fleet) folderFor(name string) string {
	dir := filepath.Dir(testbed.SocketPath(f.t))
	if f.vault != nil {
		f.allowVault(name)
		replaceFile(f.t, filepath.Join(dir, tokenName), []byte(f.vault.Token(name)))
	}
	return dir
}

func (f *fleet) allowVault(name string) { f.vault.Policy(name, "transit/*") }

func (f *fleet) envOf(role string) []string {
	return append(f.aws.Env(), f.aws.IssueCredentials(role).Env()...)
}

func (f *fleet) newAWSKey(name, region string) testbed.Backend {
	key := f.aws.CreateKey(fakeaws.KeySpec{Region: region})
	return testbed.Backend{Name: name, AWS: testbed.AWSBackend{Key: key.ARN}}
}

// edit changes the operator's config file, and no member's.
func (f *fleet) edit(backends ...testbed.Backend) {
	f.t.Helper()
	f.config = testbed.NewNode(f.t, socketName, nil).Config(testbed.Keyring{
		Backends: backends, Format: f.format, ProbeInterval: "2s", StateDir: stateName, ReloadOnChange: true,
		RotationPeriod: f.rotationPeriod,
	})
	replaceFile(f.t, configIn(f.desk), f.config)
	file, err := config.ReadFile(configIn(f.desk))
	testbed.Must(f.t, err)
	f.configHash = file.Hash()
}

func (f *fleet) startCtl(args ...string) *testbed.Process {
	return testbed.Start(f.t, testbed.Binary(f.t, "kms-gatewayctl"), args, nil)
}

func (f *fleet) startRewrapper(through *member, rate int, flags ...string) *testbed.Process {
	p := f.startCtl(slices.Concat([]string{
		"rewrap", "--watch", "--interval=2s", "--settle=" + fleetSettle.String(), fmt.Sprint("--rate=", rate),
		"--page-size=5", "--kubeconfig=" + through.api.kubeconfig(),
	}, f.countFlags, flags)...)
	f.rewrappers = append(f.rewrappers, p)
	return p
}

// await is testbed.Eventually for checks that cost a process, or wait for a Status poll.
func (f *fleet) await(what string, check func() error) {
	f.t.Helper()
	deadline := time.Now().Add(fleetPatience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			f.t.Fatalf("%s: not after %s: %v", what, fleetPatience, err)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

// waited is the outcome of "cluster wait".
type waited struct {
	cluster.State
	Answer verdict.Answer
	status int
	said   string
}

// runWait runs "cluster wait" through the first member.
func (f *fleet) runWait(goal string, timeout time.Duration, flags ...string) waited {
	f.t.Helper()
	p := f.startCtl(slices.Concat([]string{
		"cluster", "wait", "--for=" + goal, "--config=" + configIn(f.desk), "--timeout=" + timeout.String(),
		"--output=json", "--kubeconfig=" + f.members[0].api.kubeconfig(),
	}, f.countFlags, flags)...)
	for deadline := time.Now().Add(timeout); p.Running() && time.Now().Before(deadline); {
		time.Sleep(25 * time.Millisecond)
	}
	w := waited{status: p.Wait(), said: p.Stderr()}
	testbed.Must(f.t, json.Unmarshal([]byte(p.Stdout()), &w))
	return w
}

func (f *fleet) waitFor(goal string) cluster.State {
	f.t.Helper()
	w := f.runWait(goal, fleetPatience)
	if w.status != 0 || w.Answer != verdict.Yes {
		f.t.Fatalf("cluster wait --for %s exited with %d: %s", goal, w.status, w.said)
	}
	return w.State
}

// refuses checks that the command has exited 1 and given all of the causes.
func (w waited) refuses(causes ...string) error {
	return errors.Join(wantEqual("the exit status", w.status, 1), testbed.Mentions(w.said, causes...))
}

// awaitRefusal waits until the cluster is not converged, for all of the causes.
func (f *fleet) awaitRefusal(causes []string, flags ...string) {
	f.t.Helper()
	f.await("cluster wait refuses", func() error { return f.runWait("converged", 0, flags...).refuses(causes...) })
}

// awaitAnswer waits until a gate says no or unknown, for all of the causes.
func (f *fleet) awaitAnswer(goal string, want verdict.Answer, causes ...string) {
	f.t.Helper()
	f.await("cluster wait --for "+goal+" says "+string(want), func() error {
		w := f.runWait(goal, 0)
		if w.Answer != want {
			return fmt.Errorf("it says %s: %s", w.Answer, w.said)
		}
		return w.refuses(causes...)
	})
}

func (f *fleet) client() *cluster.Client {
	client, err := cluster.NewClient(f.members[0].api.config, cluster.DefaultNamespace)
	testbed.Must(f.t, err)
	return client
}

// awaitRun waits for an unfinished run in a state, with at least so many objects done.
func (f *fleet) awaitRun(state cluster.RunState, done int64) (run cluster.Run) {
	f.t.Helper()
	client := f.client()
	f.await(fmt.Sprintf("a run is %s at %d objects or more", state, done), func() error {
		objects, err := client.List(f.t.Context())
		if err != nil {
			return err
		}
		latest := objects.Record.Latest
		if latest == nil || latest.State != state || latest.Done < done {
			return fmt.Errorf("the latest is %+v", latest)
		}
		run = *latest
		return nil
	})
	return run
}

// wantNoRunToStart watches for longer than a rewrapper takes to start one.
func (f *fleet) wantNoRunToStart() {
	f.t.Helper()
	starts := func() (n int) {
		for _, p := range f.rewrappers {
			n += strings.Count(p.Stdout(), "RewrapStarted")
		}
		return n
	}
	before := starts()
	testbed.Consistently(f.t, 3*fleetSettle, "no run starts", func() error {
		return wantEqual("the number of runs", starts(), before)
	})
}

// stored counts the Secrets in etcd by key_id, or by provider where that is not the gateway.
func (f *fleet) stored() map[string]int {
	f.t.Helper()
	counts := map[string]int{}
	for _, g := range auditOf(f.t, nil, 0, "--endpoints", f.etcd.client).Groups {
		switch {
		case g.Resource != "secrets" || g.Objects == 0:
		case g.Name == testbed.ProviderName:
			counts[g.KeyID] += g.Objects
		default:
			counts[string(g.Provider)] += g.Objects
		}
	}
	return counts
}

// allUnder checks that etcd holds Secrets under one key_id, and no others.
func (f *fleet) allUnder(keyID string) error {
	counts := f.stored()
	if len(counts) != 1 || counts[keyID] == 0 {
		return fmt.Errorf("etcd holds %v, want only %s", counts, keyID)
	}
	return nil
}

// audit decrypts etcd with the operator's config, but for some backends, and demands an exit status.
func (f *fleet) audit(status int, without ...testbed.Backend) audit.Source {
	f.t.Helper()
	args := []string{"--endpoints", f.etcd.client, "--config", configIn(f.desk)}
	for _, b := range without {
		args = append(args, "--without-key", b.Name)
	}
	return auditOf(f.t, f.envOf(operatorName), status, args...)
}

// wantLossWithout demands that some object needs those backends. That one of them writes is not enough.
func (f *fleet) wantLossWithout(backends ...testbed.Backend) {
	f.t.Helper()
	if found := f.audit(1, backends...); found.Lost == 0 {
		f.t.Fatalf("audit finds nothing that would be lost: %+v", found)
	}
}

func wantEqual[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s is %v, want %v", what, got, want)
	}
	return nil
}
