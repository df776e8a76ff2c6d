package resources_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/resources"
)

func TestStorageDirsHaveTheFilesNames(t *testing.T) {
	for dir, want := range map[string]string{
		"deployments": "deployments.apps", "minions": "nodes", "services/endpoints": "endpoints", "events": "events",
		"ingress": "ingresses.networking.k8s.io", "leases": "leases.coordination.k8s.io", "masterleases": "",
	} {
		if got, ok := resources.OfStorageDir(dir); got != want || ok != (want != "") {
			t.Errorf("%s: got %q, want %q", dir, got, want)
		}
	}
}

func TestNamesThatCoverNothing(t *testing.T) {
	for name, want := range map[string]string{
		"configmap": "configmaps", "deployments": "deployments.apps", "deployment.app": "deployments.apps",
		"ingress.networking.k8s.io": "ingresses.networking.k8s.io", "widgets": "",
	} {
		if got, wrong := resources.Misspelt(name); got != want || !wrong {
			t.Errorf("%s: got %q and %v, want %q", name, got, wrong, want)
		}
	}
	for _, name := range []string{"secrets", "secrets.", "*.", "*.*", "*.apps", "secrets.example.com", "jobs.batch"} {
		if _, wrong := resources.Misspelt(name); wrong {
			t.Errorf("%s is taken for misspelt", name)
		}
	}
}
