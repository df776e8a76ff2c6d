// Package kops_test checks generated specs with kOps's own parser and
// validation. It is a module of its own because kOps is large and needs a
// newer Go than the gateway. "make e2e" runs it.
package kops_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/kops/pkg/apis/kops"
	"k8s.io/kops/pkg/apis/kops/v1alpha2"
	"k8s.io/kops/pkg/apis/kops/validation"
	"k8s.io/kops/pkg/kopscodecs"
	"k8s.io/kops/util/pkg/text"
	"k8s.io/kops/util/pkg/vfs"
	"sigs.k8s.io/yaml"
)

const (
	testdata = "../../internal/operator/install/kops/testdata/"
	key      = "arn:aws:kms:us-east-1:111122223333:key/1234abcd"
	role     = "arn:aws:iam::111122223333:role/kms"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(name)
	must(t, err)
	return data
}

// manifests runs the program that CTL names, and returns one of its files.
func manifests(t *testing.T, file string, args ...string) []byte {
	t.Helper()
	dir := t.TempDir()
	args = slices.Concat([]string{"manifests", "--image=registry.example/kms-gateway:1", "--out", dir}, args)
	if out, err := exec.Command(os.Getenv("CTL"), args...).CombinedOutput(); err != nil {
		t.Fatalf("CTL must name kms-gatewayctl, as \"make e2e\" has it: %v: %s", err, out)
	}
	return read(t, filepath.Join(dir, file))
}

// parse reads a file as "kops replace" does, and validates its instance groups.
func parse(t *testing.T, file []byte) (cluster *kops.Cluster) {
	t.Helper()
	for _, document := range text.SplitContentToSections(file) {
		object, _, err := kopscodecs.Decode(document, nil)
		must(t, err)
		switch o := object.(type) {
		case *kops.Cluster:
			must(t, yaml.UnmarshalStrict(document, &v1alpha2.Cluster{}))
			cluster = o
		case *kops.InstanceGroup:
			must(t, validation.ValidateInstanceGroup(o, nil, false).ToAggregate())
		}
	}
	return cluster
}

func validate(cluster *kops.Cluster) error {
	return validation.ValidateCluster(cluster, false, vfs.NewTestingVFSContext()).ToAggregate()
}

// withFragment lays a fragment's fields over the sample cluster, as an edit would.
func withFragment(t *testing.T, fragment []byte) *kops.Cluster {
	t.Helper()
	var cluster v1alpha2.Cluster
	must(t, yaml.UnmarshalStrict(text.SplitContentToSections(read(t, testdata+"cluster.yaml"))[0], &cluster))
	cluster.Spec.FileAssets, cluster.Spec.EncryptionConfig = nil, nil
	must(t, yaml.UnmarshalStrict(fragment, &cluster))
	edited, err := yaml.Marshal(cluster)
	must(t, err)
	return parse(t, edited)
}

func wantGateway(t *testing.T, cluster *kops.Cluster) {
	t.Helper()
	must(t, validate(cluster))
	if on := cluster.Spec.EncryptionConfig; on == nil || !*on {
		t.Error("encryptionConfig is not on")
	}
	if policy := cluster.Spec.AdditionalPolicies["control-plane"]; !strings.Contains(policy, "kms:Decrypt") {
		t.Errorf("the control plane's policy is %q", policy)
	}
	var reached []string
	for _, asset := range cluster.Spec.FileAssets {
		if slices.Contains(asset.Roles, kops.InstanceGroupRoleControlPlane) {
			reached = append(reached, asset.Path)
		}
	}
	want := []string{"/etc/kms-gateway/config.yaml", "/etc/kubernetes/manifests/kms-gateway.yaml"}
	if !slices.Equal(reached, want) {
		t.Errorf("control-plane nodes get %q, want %q", reached, want)
	}
}

func TestKopsAcceptsAMergedSpec(t *testing.T) {
	for _, version := range []string{"v1", "v2"} {
		cluster := parse(t, manifests(t, "cluster.yaml", "kops", "--kms-version", version,
			"--cluster", testdata+"cluster.yaml", "--encryption-config", testdata+"encryption.yaml"))
		wantGateway(t, cluster)
		cluster.Spec.AdditionalPolicies["control-plane"] = "not JSON"
		if validate(cluster) == nil {
			t.Error("the validation passes a broken policy")
		}
	}
}

func TestKopsAcceptsTheFragment(t *testing.T) {
	wantGateway(t, withFragment(t, manifests(t, "cluster-fragment.yaml", "kops", "--key", key,
		"--encryption-config=none")))
}

func TestKopsAcceptsTheSidecarsPermissions(t *testing.T) {
	for _, extra := range [][]string{nil, {"--policy-arn", "arn:aws:iam::111122223333:policy/kms"}} {
		cluster := withFragment(t, manifests(t, "kops-permissions.yaml", append([]string{
			"sidecar", "--key", key, "--namespace", "tenant", "--role-arn", role, "--encryption-config=none",
			"--oidc-provider", "arn:aws:iam::111122223333:oidc-provider/issuer.example",
		}, extra...)...))
		cluster.Spec.ServiceAccountIssuerDiscovery = &kops.ServiceAccountIssuerDiscoveryConfig{
			DiscoveryStore: "memfs://discovery/shop", EnableAWSOIDCProvider: true,
		}
		must(t, validate(cluster))
		entries := cluster.Spec.IAM.ServiceAccountExternalPermissions
		if len(entries) != 1 || entries[0].Namespace != "tenant" {
			t.Errorf("kOps read %+v", entries)
		}
	}
}
