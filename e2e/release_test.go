//go:build e2e && slow

package e2e_test

import (
	"crypto/sha256"
	"crypto/x509"
	"debug/buildinfo"
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/softhsm"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	module         = "github.com/kmsgateway/kms-gateway"
	releaseVersion = "1.2.3"
)

// It is not parallel: its builds would starve tests that have bounds to meet.
func TestSlowEachReleasedFormStoresASecret(t *testing.T) {
	source, err := filepath.Abs("..")
	testbed.Must(t, err)
	dist := t.TempDir()
	shell(t, source, nil, "go", "-C", "hack/dist", "run", ".", "-out", dist, "-version", releaseVersion,
		"-arch", runtime.GOARCH)
	prefix := "kms-gateway_" + releaseVersion + "_"
	sums := shell(t, dist, nil, "sha256sum", "--check", "SHA256SUMS")
	testbed.Must(t, testbed.Mentions(sums, ".deb: OK", ".rpm: OK", ".oci.tar: OK", ".cdx.json: OK",
		"NOTICES.txt: OK"))

	sbom, err := os.ReadFile(filepath.Join(dist, prefix+"linux_"+runtime.GOARCH+".cdx.json"))
	testbed.Must(t, err)
	testbed.Must(t, testbed.Mentions(string(sbom), "CycloneDX", "pkg:golang/google.golang.org/grpc@v",
		"pkg:golang/stdlib@1."))
	if strings.Contains(string(sbom), "k8s.io/client-go") || strings.Contains(string(sbom), "go.etcd.io") {
		t.Error("the daemon links client-go or etcd")
	}

	image, deb := unpackImage(t, filepath.Join(dist, prefix+"image.oci.tar")), t.TempDir()
	shell(t, dist, nil, "dpkg-deb", "--extract", prefix+runtime.GOARCH+".deb", deb)
	for _, program := range []string{
		image + "/kms-gateway", image + "/kms-gatewayctl", deb + "/usr/bin/kms-gateway",
		deb + "/usr/bin/kms-gatewayctl",
	} {
		testbed.Must(t, testbed.Mentions(shell(t, dist, nil, program, "--version"), "v"+releaseVersion))
		binary, err := elf.Open(program)
		testbed.Must(t, err)
		if slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
			t.Errorf("%s is not static", program)
		}
		testbed.Must(t, binary.Close())
	}

	wantNotices(t, filepath.Join(dist, prefix), image, deb)
	shell(t, deb, nil, "diff", "--recursive", "usr/share/doc/kms-gateway/docs", filepath.Join(source, "docs"))
	awsOnly := unpackImage(t, filepath.Join(dist, prefix+"image_awsonly.oci.tar")) + "/kms-gateway"
	wantOnlyAWS(t, awsOnly)

	// A pod's args follow the entrypoint, and may begin with the old program's name.
	viaArgs := scriptIn(t, image, `exec "$0.root/kms-gateway" /aws-encryption-provider "$@"`)
	fips := unpackImage(t, filepath.Join(dist, prefix+"image_fips.oci.tar"))
	built, err := buildinfo.ReadFile(fips + "/kms-gateway")
	testbed.Must(t, err)
	testbed.Must(t, testbed.Mentions(built.String(), "GOFIPS140=v1.0.0"))

	c := startDirectCluster(t, "v1", image+"/aws-encryption-provider")
	names := []string{"image-command"}
	c.write(names[0])
	for name, binary := range map[string]string{
		"image-args": viaArgs,
		"aws-only":   awsOnly,
		"fips":       scriptIn(t, fips, `exec env `+strictFIPS+` "$0.root/kms-gateway" "$@"`),
		"deb":        deb + "/usr/bin/kms-gateway",
		"go-install": goInstall(t, source),
	} {
		c.swapPlugin(binary)
		c.api.Await("reads through "+name, func() error { return c.api.readSecrets(names...) })
		c.write(name)
		names = append(names, name)
		if strings.Contains(c.plugin.Output(), "ignoring") {
			t.Errorf("%s: %s", name, c.plugin.Output())
		}
	}
	testbed.Must(t, c.api.readSecrets(names...))

	suffix := "_" + releaseVersion + "_linux_" + runtime.GOARCH
	for _, program := range []string{"kms-gateway", "kms-gatewayctl"} {
		file := program + suffix + "_pkcs11"
		testbed.Must(t, testbed.Mentions(sums, file+": OK", file+".cdx.json: OK"))
		testbed.Must(t, testbed.Mentions(shell(t, dist, nil, "./"+file, "--version"), "v"+releaseVersion))
		testbed.Must(t, testbed.Mentions(shell(t, dist, nil, "cat", file+".cdx.json"),
			"pkg:golang/github.com/miekg/pkcs11@v"))
	}
	wantPKCS11OnlyInItsBuild(t, filepath.Join(dist, "kms-gateway"+suffix),
		filepath.Join(dist, "kms-gateway"+suffix+"_pkcs11"))
}

// scriptIn writes a shell script to which an image's root is "$0.root".
func scriptIn(t *testing.T, image, command string) string {
	t.Helper()
	script := filepath.Join(t.TempDir(), "script")
	testbed.Must(t, os.Symlink(image, script+".root"))
	testbed.Must(t, os.WriteFile(script, []byte("#!/bin/sh\n"+command+"\n"), 0o700)) //nolint:gosec // A script.
	return script
}

// wantOnlyAWS demands that a gateway links no other cloud's SDK, and refuses their backends by name.
func wantOnlyAWS(t *testing.T, gateway string) {
	t.Helper()
	info, err := buildinfo.ReadFile(gateway)
	testbed.Must(t, err)
	for _, c := range []struct{ service, sdk, settings string }{
		{"Vault", "github.com/hashicorp/vault", "vault: {key: k}"},
		{"Google Cloud KMS", "cloud.google.com/go", "gcp: {key: k}"},
		{"Azure Key Vault", "github.com/Azure", "azure: {key: k}"},
	} {
		if strings.Contains(info.String(), c.sdk) {
			t.Errorf("the AWS-only gateway links %s", c.sdk)
		}
		config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
			"version: 1\nstateDir: ''\nkeyrings: [{listen: %q, backends: [{name: a, %s}]}]\n",
			testbed.SocketPath(t), c.settings))
		refused := testbed.Start(t, gateway, []string{"--config=" + config, "--termination-log=" + os.DevNull}, nil)
		refused.WantExit(78)
		testbed.Must(t, testbed.Mentions(refused.Output(), c.service+" is left out of this AWS-only build"))
	}
}

// wantNotices holds the licence notices against what the linker says that it put in the programs.
func wantNotices(t *testing.T, prefix, image, deb string) {
	t.Helper()
	const file, dir = "THIRD_PARTY_NOTICES.txt", "/usr/share/doc/kms-gateway/"
	read := func(path string) string {
		data, err := os.ReadFile(path)
		testbed.Must(t, err)
		return string(data)
	}
	notices := read(prefix + file)
	if read(image+dir+file) != notices || read(deb+dir+file) != notices {
		t.Error("the image or the deb has other notices than the release")
	}
	// An rpm's header, which is not compressed, lists each file's name and digest.
	rpm := read(prefix + runtime.GOARCH + ".rpm")
	if !strings.Contains(rpm, file) || !strings.Contains(rpm, fmt.Sprintf("%x", sha256.Sum256([]byte(notices)))) {
		t.Error("the rpm lacks the notices")
	}
	for _, program := range []string{
		image + "/kms-gateway", image + "/kms-gatewayctl", prefix + "linux_" + runtime.GOARCH + "_pkcs11",
	} {
		info, err := buildinfo.ReadFile(program)
		testbed.Must(t, err)
		names := []string{"Go " + info.GoVersion}
		for _, dep := range info.Deps {
			names = append(names, dep.Path+" "+dep.Version)
		}
		for _, name := range names {
			if !strings.Contains(notices, "== "+name+": ") {
				t.Errorf("%s links %s, which the notices lack", program, name)
			}
		}
	}
}

func wantPKCS11OnlyInItsBuild(t *testing.T, static, withCgo string) {
	t.Helper()
	token, socket := softhsm.New(t), testbed.SocketPath(t)
	config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
		"version: 1\nstateDir: ''\nkeyrings: [{listen: %q, "+
			"backends: [{name: hsm, pkcs11: {moduleFile: %q, token: %q, key: %q, pinFile: %q}}]}]\n",
		socket, token.Module, softhsm.Label, softhsm.Key, token.PINFile))
	options := testbed.Options{Peer: withCgo, NoListen: true, Env: token.Env(), Args: []string{
		"--config=" + config, "--termination-log=" + testbed.WriteFile(t, "termination-log", nil),
	}}
	g := testbed.StartHealthy(t, options)
	client := testbed.Dial(t, socket)
	g.Await("serves from SoftHSM", func() error { return client.RoundTrip(t.Context()) })
	g.Stop()

	options.Peer = static
	g = testbed.StartGateway(t, options)
	testbed.Eventually(t, "the static build refuses", func() error {
		return testbed.Mentions(g.Output(), "PKCS#11 is left out", "_pkcs11")
	})
}

// unpackImage follows the OCI layout by hand, and returns the image's root.
func unpackImage(t *testing.T, archive string) string {
	t.Helper()
	store, root := t.TempDir(), t.TempDir()
	shell(t, store, nil, "tar", "-xf", archive)
	type descriptor struct {
		Digest     string
		Entrypoint []string
	}
	var document struct {
		Manifests, Layers []descriptor
		Config            descriptor
	}
	blob := func(d descriptor) string {
		return filepath.Join(store, "blobs", strings.Replace(d.Digest, ":", "/", 1))
	}
	read := func(path string) {
		data, err := os.ReadFile(path)
		testbed.Must(t, err)
		testbed.Must(t, json.Unmarshal(data, &document))
	}
	read(filepath.Join(store, "index.json"))
	read(blob(document.Manifests[0])) // The index of architectures.
	read(blob(document.Manifests[0])) // The image.
	read(blob(document.Config))
	if !slices.Equal(document.Config.Entrypoint, []string{"/kms-gateway"}) {
		t.Errorf("the entrypoint is %q", document.Config.Entrypoint)
	}
	shell(t, root, nil, "tar", "-xzf", blob(document.Layers[0]))
	roots, err := os.ReadFile(filepath.Join(root, "etc/ssl/certs/ca-certificates.crt"))
	testbed.Must(t, err)
	if !x509.NewCertPool().AppendCertsFromPEM(roots) || strings.Count(string(roots), "BEGIN CERTIFICATE") < 50 {
		t.Error("the image lacks CA roots")
	}
	return root
}

// goInstall installs the last commit through a git URL that leads to this
// checkout, and takes other modules from the local cache, so it needs no network.
func goInstall(t *testing.T, source string) string {
	t.Helper()
	bin := t.TempDir()
	shell(t, bin, []string{
		"GOBIN=" + bin, "CGO_ENABLED=0", "GONOPROXY=" + module, "GOSUMDB=off",
		"GOPROXY=file://" + shell(t, source, nil, "go", "env", "GOMODCACHE") + "/cache/download",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + source + ".insteadOf",
		"GIT_CONFIG_VALUE_0=https://" + module,
	}, "go", "install", "-trimpath", module+"/cmd/kms-gateway@"+shell(t, source, nil, "git", "rev-parse", "HEAD"))
	return filepath.Join(bin, "kms-gateway")
}
