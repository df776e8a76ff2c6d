package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func providerFile(t *testing.T, name, socket string) string {
	return testbed.WriteFile(t, "encryption.yaml", fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{kms: {apiVersion: v2, name: %s, endpoint: "unix://%s"}}]}]
`, name, socket))
}

func TestDoctorTellsWhetherTheFilesReadTheData(t *testing.T) {
	t.Parallel()
	k, socket := newOfflineKeys(t), testbed.SocketPath(t)
	snapshot := "--snapshot=" + fake.New(t).Secret("a", fake.KMS(t, "gateway", fake.Seed, k.v2)).Save()
	doctor := func(status int, keyFile, provider string, more ...string) string {
		out, problem := ctl(t, status, append([]string{
			"doctor", "--local-key-file", keyFile, "--listen", socket, "--health-port=",
			"--encryption-config", providerFile(t, provider, socket),
		}, more...)...)
		wantNoContent(t, out, problem)
		return out
	}
	wantText(t, doctor(0, k.keyFile, "gateway", snapshot), "stored-data", "1 objects open")
	wantText(t, doctor(0, k.keyFile, "renamed"), "stored-data", "not checked")
	wantText(t, doctor(exitFailed, k.keyFile, "renamed", snapshot), "secrets/default/a", `no kms provider "gateway"`)
	wantText(t, doctor(exitFailed, newOfflineKeys(t).keyFile, "gateway", snapshot), "would not open")
	_, problem := ctl(t, exitBadInput, "doctor", snapshot)
	wantText(t, problem, "give the files")
}

func TestAuditIsEvidenceOfWhatItRead(t *testing.T) {
	t.Parallel()
	k, encryption := newOfflineKeys(t), providerFile(t, "gateway", "/run/kms.sock")
	snapshot := fake.New(t).Secret("a", fake.KMS(t, "gateway", fake.Seed, k.v2)).Save()
	sum := func(path string) string {
		data, err := os.ReadFile(path)
		testbed.Must(t, err)
		return fmt.Sprintf("%x", sha256.Sum256(data))
	}
	file, err := config.ReadFile(k.config)
	testbed.Must(t, err)
	r := ctlJSON[audit.Report](t, 0, "audit", "--snapshot", snapshot, "--config", k.config,
		"--encryption-config", encryption)
	read := r.Sources[0].Evidence
	if r.Verdict != audit.Proven || r.Time.IsZero() || r.Version == "" || r.ConfigHash != file.Hash() ||
		r.EncryptionConfigHash != "sha256:"+sum(encryption) || read.SHA256 != sum(snapshot) || read.Revision != 2 {
		t.Errorf("got %+v", r)
	}
	out, _ := ctl(t, 0, "audit", "--snapshot", snapshot)
	wantText(t, out, "Is every live value well formed?", "Not asked:", "etcdctl defrag")
}
