package doctor

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// fileFindings is what examine leaves out.
func fileFindings(t *testing.T, o Options, daemonFlags ...string) []verdict.Finding {
	t.Helper()
	all, err := try(t, o, daemonFlags...)
	testbed.Must(t, err)
	return slices.DeleteFunc(all, func(f verdict.Finding) bool { return !aboutFiles(f) })
}

// keyTree makes DIR/keys/sub/key, which anyone may read, and links to it.
func keyTree(t *testing.T) (dir string) {
	t.Helper()
	dir = t.TempDir()
	testbed.Must(t, os.MkdirAll(dir+"/keys/sub", 0o700))
	testbed.Must(t, os.Rename(localKey(t).Local.KeyFile, dir+"/keys/sub/key"))
	testbed.Must(t, os.Mkdir(dir+"/links", 0o700))
	testbed.Must(t, os.Symlink(dir+"/keys/sub/key", dir+"/links/absolute"))
	testbed.Must(t, os.Symlink("../keys/sub", dir+"/links/relative"))
	for _, name := range []string{"keys", "keys/sub", "keys/sub/key", "links"} {
		testbed.Must(t, os.Chmod(filepath.Join(dir, name), 0o755)) //nolint:gosec // The key protects nothing.
	}
	return dir
}

// keyFlag writes a config that names one file. Its server has no address.
func keyFlag(t *testing.T, file string) string {
	t.Helper()
	return "--config=" + testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
		`{version: 1, healthAddress: "127.0.0.1:0", keyrings: [{listen: %q, `+
			`backends: [{name: v, vault: {address: "https://vault.invalid", key: k, tokenFile: %q}}]}]}`,
		testbed.SocketPath(t), file))
}

func TestStaticPodReadsItsFiles(t *testing.T) {
	t.Parallel()
	const stranger = "runAsUser: 54321, runAsGroup: 54321"
	for _, c := range []struct {
		// mounts are paths below the key tree, as MOUNT or MOUNT=HOST. closed loses others' permissions.
		name, file, mounts, user, closed, faults, word string
	}{
		{name: "sound", mounts: "keys", user: stranger, word: "may read"},
		{name: "file alone", mounts: "keys/sub/key", user: stranger, closed: "keys/sub", word: "may read"},
		{name: "not mounted", mounts: "links", faults: "fail file-mounted", word: "no such file"},
		{name: "other host path", mounts: "keys=links", faults: "fail file-access", word: "links/sub/key"},
		{
			name: "closed file", mounts: "keys", user: stranger, closed: "keys/sub/key",
			faults: "fail file-access", word: "cannot read",
		},
		{
			name: "closed directory", mounts: "keys", user: stranger, closed: "keys/sub",
			faults: "fail file-access", word: "keys/sub, which has",
		},
		{
			name: "closed mount", mounts: "keys", user: stranger, closed: "keys",
			faults: "fail file-access", word: "keys, which has",
		},
		{name: "closed above the mount", mounts: "keys/sub", user: stranger, closed: "keys", word: "may read"},
		{
			name: "group", mounts: "keys", closed: "keys/sub/key", word: "may read",
			user: fmt.Sprint("runAsUser: 54321, runAsGroup: ", os.Getgid()),
		},
		{name: "link in reach", file: "links/absolute", mounts: "links keys", word: "keys/sub/key"},
		{name: "link out", file: "links/absolute", mounts: "links", faults: "fail file-access", word: "a link leads"},
		{name: "linked directory", file: "links/relative/key", mounts: "links", faults: "fail file-access"},
		{name: "mounted link", file: "links/relative/key", mounts: "links/relative", word: "may read"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			dir := keyTree(t)
			if c.closed != "" {
				testbed.Must(t, os.Chmod(filepath.Join(dir, c.closed), 0o750)) //nolint:gosec // As above.
			}
			var mounts, volumes string
			for i, mount := range strings.Fields(c.mounts) {
				at, host, _ := strings.Cut(mount, "=")
				mounts += fmt.Sprintf("{name: v%d, mountPath: %q},", i, dir+"/"+at)
				volumes += fmt.Sprintf("{name: v%d, hostPath: {path: %q}},", i, dir+"/"+cmp.Or(host, at))
			}
			pod := testbed.WriteFile(t, "pod.yaml", fmt.Appendf(nil,
				"spec: {containers: [{name: kms-gateway, securityContext: {%s}, volumeMounts: [%s]}], volumes: [%s]}",
				c.user, mounts, volumes))
			flag := keyFlag(t, dir+"/"+cmp.Or(c.file, "keys/sub/key"))
			wantFaults(t, fileFindings(t, Options{GatewayManifest: pod}, flag), c.faults, c.word)
		})
	}
}

func TestRootNeedsACapabilityForAClosedFile(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	testbed.Must(t, os.Chmod(dir, 0o755)) //nolint:gosec // Only the file is to be closed.
	testbed.Must(t, os.WriteFile(dir+"/key", nil, 0))
	for capabilities, faults := range map[string]string{
		"":                                    "",
		"drop: [ALL]":                         "fail file-access",
		"drop: [DAC_OVERRIDE]":                "fail file-access",
		"drop: [ALL], add: [DAC_OVERRIDE]":    "",
		"drop: [ALL], add: [DAC_READ_SEARCH]": "",
	} {
		pods, err := readPods(testbed.WriteFile(t, "pod.yaml", fmt.Appendf(nil,
			"spec: {containers: [{name: kms-gateway, securityContext: {capabilities: {%s}}, "+
				"volumeMounts: [{name: v, mountPath: /v}]}], volumes: [{name: v, hostPath: {path: %q}}]}",
			capabilities, dir)))
		testbed.Must(t, err)
		var c cluster
		c.checkFileAccess(plugins(pods)[0], "/v/key")
		wantFaults(t, c.report, faults)
	}
}

func TestSidecarMountsItsFiles(t *testing.T) {
	t.Parallel()
	const other = "items: [{key: a, path: other}]"
	for _, c := range []struct{ file, volume, faults string }{
		{"/v/token", "secret: {secretName: s}", ""},
		{"token", "secret: {items: [{key: a, path: token}]}", ""},
		{"/v/token", "hostPath: {path: /on/another/machine}", ""},
		{"/v/token", "secret: {" + other + "}", "fail file-mounted"},
		{"/v/token", "configMap: {" + other + "}", "fail file-mounted"},
		{"/v/token", "projected: {sources: [{secret: {" + other + "}}]}", "fail file-mounted"},
		{"/v/token", "projected: {sources: [{secret: {" + other + "}}, {serviceAccountToken: {path: token}}]}", ""},
		{"/w/token", "secret: {}", "fail file-mounted"},
		{"/var/run/secrets/example/token", "secret: {}", "warn file-mounted"},
	} {
		pod := testbed.WriteFile(t, "pod.yaml", []byte("spec: {containers: [{name: kube-apiserver}, "+
			"{name: kms-gateway, args: [--config=/v/config.yaml], volumeMounts: [{name: v, mountPath: /v}]}], "+
			"volumes: [{name: v, "+c.volume+"}]}"))
		wantFaults(t, fileFindings(t, Options{APIServerManifest: pod}, keyFlag(t, c.file)), c.faults, "file-mounted")
	}
}

func TestKopsPodMountsItsFiles(t *testing.T) {
	t.Parallel()
	dir, out := keyTree(t), t.TempDir()
	key := dir + "/keys/sub/key"
	flag := keyFlag(t, key)
	files, err := install.Generate("kops", plan.Options{
		Image:          "example/gateway:1",
		ConfigFile:     strings.TrimPrefix(flag, "--config="),
		ClusterFile:    kopsSpec(t, "1.34.3"),
		MetricsAddress: "127.0.0.1:8083",
	})
	testbed.Must(t, err)
	testbed.Must(t, install.Write(out, files))
	o := Options{Cluster: out + "/cluster.yaml"}
	wantFaults(t, fileFindings(t, o), "warn file-access", "ok file-mounted "+key)
	wantFaults(t, fileFindings(t, o, flag), "", "may read "+key)
	wantFaults(t, fileFindings(t, o, keyFlag(t, dir+"/links/absolute")), "fail file-mounted")

	spec, err := os.ReadFile(o.Cluster)
	testbed.Must(t, err)
	o.Cluster = testbed.WriteFile(t, "edited.yaml", []byte(strings.ReplaceAll(string(spec), key, "/opt/key")))
	wantFaults(t, fileFindings(t, o), "fail file-mounted, warn file-access", "mount /opt")
}

func TestWithoutAPodNoMountIsChecked(t *testing.T) {
	t.Parallel()
	key := localKey(t).Local.KeyFile
	wantFaults(t, fileFindings(t, Options{}, keyFlag(t, key)), "warn file-mounted", "--gateway-manifest")
	wantFaults(t,
		fileFindings(t, Options{}, "--local-key-file="+key, "--listen="+testbed.SocketPath(t), "--health-port="),
		"warn file-mounted")
}
