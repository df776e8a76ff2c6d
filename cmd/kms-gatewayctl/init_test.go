package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestInitMakesKeysThatTheDaemonAndDoctorAccept(t *testing.T) {
	t.Parallel()
	dir, socket, health := t.TempDir(), testbed.SocketPath(t), testbed.FreeAddress(t)
	local, private, out := dir+`/a, "b": #c.key`, dir+"/escrow.key", dir+"/config.yaml"
	state := dir + `/state: "#a"`
	written := ctlJSON[struct{ Files []starter.File }](t, 0,
		"init", "--new-local-key", local, "--new-escrow-key", private, "--listen", socket, "--health-port", health,
		"--state-dir", state, "--out", out)
	if len(written.Files) != 4 || written.Files[0].Path != local {
		t.Fatalf("init wrote %+v", written)
	}
	text, err := os.ReadFile(out)
	testbed.Must(t, err)
	wantText(t, string(text), "# In order of preference.")
	for _, key := range []string{local, private} {
		info, err := os.Stat(key)
		testbed.Must(t, err)
		secret, err := os.ReadFile(key)
		testbed.Must(t, err)
		words := strings.Fields(string(secret))
		if info.Mode() != 0o600 || strings.Contains(string(text), words[len(words)-1]) {
			t.Errorf("%s has mode %v, or is in the config", key, info.Mode())
		}
	}

	file, err := config.ReadFile(out)
	testbed.Must(t, err)
	in := escrowed(t, file.Keyrings[0].Backends[1].Escrow.Recipient)
	ctl(t, 0, "recover", "--snapshot", in, "--escrow-identity", private)

	exposed, _ := ctl(t, exitFailed, "doctor", "--config", out)
	if !strings.HasPrefix(exposed, "Failed: 1 fail") || strings.Contains(exposed, "AGE-SECRET") {
		t.Errorf("doctor does not lead with its verdict, or shows the key:\n%s", exposed)
	}
	wantText(t, exposed, "escrow-key", private)
	testbed.Must(t, os.Remove(private))
	before, _ := ctl(t, 0, "doctor", "--config", out, "--debug")
	wantText(t, before, "Passed: 0 fail", "round-trip local", "round-trip escrow", "is free")
	if _, err := os.Stat(state); err == nil {
		t.Error("init or doctor made stateDir, which is the daemon's")
	}
	g := testbed.StartHealthy(t, testbed.Options{NoListen: true, Health: health, Args: []string{"--config=" + out}})
	testbed.Must(t, testbed.Dial(t, socket).RoundTrip(t.Context()))
	testbed.Eventually(t, "the daemon makes stateDir", func() error {
		_, err := os.Stat(state)
		return err
	})
	running, _ := ctl(t, 0, "doctor", "--config", out)
	wantText(t, running, "is held by the running gateway itself", "is held by a running gateway, with key_id")

	// To a gateway with another socket, that port is simply taken.
	second, _ := ctl(t, exitFailed, "doctor", "--local-key-file", local, "--listen", testbed.SocketPath(t),
		"--health-port", g.Health)
	wantText(t, second, "is taken by another process", "cure: choose another port")
	_, problem := ctl(t, exitBadInput, "doctor",
		"--config", testbed.WriteFile(t, "bad.yaml", []byte("version: 1\nkeyring: []\n")))
	wantText(t, problem, "line 2", "keyrings")
}

func TestInitKeepsOrderAndValuesAsText(t *testing.T) {
	t.Parallel()
	out := filepath.Join(t.TempDir(), "config.yaml")
	ctl(t, 0, "init", "--out", out, "--key-cache",
		"--vault-key", "010,address=https://vault.example,appRole.roleId=*a,appRole.secretIdFile=secret,name=main",
		"--key", "mrk-1,region=us-east-1,replicaRegions=us-west-2,replicaRegions=eu-west-1,encryptionContext.<<=null,"+
			`"encryptionContext.k8s.io/a=x, y=""z""`+"\n"+`version: 2 # é"`,
		"--key", "alias/old,decryptOnly=true")
	file, err := config.ReadFile(out)
	testbed.Must(t, err)
	if file.EffectiveStateDir() != "/var/lib/kms-gateway" || file.KeyCacheDir != "/run/kms-gateway" {
		t.Errorf("the directories are %q and %q", file.EffectiveStateDir(), file.KeyCacheDir)
	}
	all := file.Keyrings[0].Backends
	secret, err := filepath.Abs("secret")
	testbed.Must(t, err)
	v := all[0].Vault
	if all[0].Name != "main" || v.Key != "010" || v.AppRole.RoleID != "*a" || v.AppRole.SecretIDFile != secret {
		t.Errorf("the first backend is %+v", v)
	}
	want := &awskms.Config{
		Key: "mrk-1", Region: "us-east-1", ReplicaRegions: []string{"us-west-2", "eu-west-1"},
		EncryptionContext: map[string]string{"<<": "null", "k8s.io/a": "x, y=\"z\"\nversion: 2 # é"},
	}
	if !reflect.DeepEqual(all[1].AWS, want) || all[1].Name != "aws" || all[2].Name != "aws-2" || !all[2].DecryptOnly {
		t.Errorf("the others are %+v and %+v", all[1].AWS, all[2])
	}
}

func TestInitTakesOverFromAEP(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ctl(t, 0, "init", "--from-aep", "--out", dir+"/config.yaml", "--key", "new,region=eu-west-1",
		"--new-escrow-key", dir+"/escrow.key", "--", "/aws-encryption-provider", "--key=alias/a,alias/b",
		"-region", "us-east-1", "--listen=/run/kms/a", "--listen=/run/kms/b", "--debug", "-health-port=:8083",
		"--encryption-context=a.io/b=c,d=e f")
	for name, want := range map[string]string{
		"direct-config.yaml": "direct aws", "config.yaml": "envelope aws aws-2 escrow",
	} {
		file, err := config.ReadFile(filepath.Join(dir, name))
		testbed.Must(t, err)
		if len(file.Keyrings) != 2 || !file.ReloadOnChange {
			t.Fatalf("%s is %+v", name, file)
		}
		for i, old := range []*awskms.Config{
			{Key: "alias/a", Region: "us-east-1", EncryptionContext: map[string]string{"a.io/b": "c", "d": "e f"}},
			{Key: "alias/b", Region: "us-east-1"},
		} {
			k := file.Keyrings[i]
			if (k.RotationPeriod == 60*24*time.Hour) != (k.Format == "envelope") {
				t.Errorf("%s has the rotationPeriod %v", name, k.RotationPeriod)
			}
			got := string(k.Format)
			for _, b := range k.Backends {
				got += " " + b.Name
			}
			if got != want || k.Listen != "/run/kms/"+old.Key[6:] || !reflect.DeepEqual(k.Backends[0].AWS, old) {
				t.Errorf("%s has %s at %s, with %+v", name, got, k.Listen, k.Backends[0].AWS)
			}
		}
	}
}

func TestInitRefusesAndLeavesNothing(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"":                                             "there is no key",
		"--new-local-key DIR/kept":                     "never overwritten",
		"--key k stray":                                "unknown command",
		"--from-aep -- --key=a,b":                      "one --key for each --listen",
		"--from-aep -- --key=$(KEY)":                   "write its value out",
		"--from-aep -- --key=k --novel":                "--novel",
		"--from-aep --vault-key k -- --key=k":          "--vault-key: address must be a URL",
		"--new-local-key DIR/link":                     "never overwritten",
		"--new-local-key DIR/a --new-escrow-key DIR/a": "never overwritten",
		"--new-local-key DIR/a --out DIR/kept":         "never overwritten",
		"--new-local-key DIR/absent/a":                 "a directory that exists",
		"--new-escrow-key DIR/a":                       "no backend can write",
		"--new-local-key DIR/a --key k,regoin=x": `--key: unknown key "regoin" in aws; ` +
			`the nearest known key is "region"`,
		"--key k --vault-key k --key k2":                     "--vault-key: address must be a URL",
		"--key k,region=a,region=b":                          "region",
		"--key k,HIDDEN":                                     "part 2 is not NAME=VALUE",
		"--key k,encryptionContext=a":                        "encryptionContext.NAME=VALUE",
		"--key k,encryptionContext.a=\xff":                   "UTF-8",
		"--key k --key-cache --state-dir=":                   "needs stateDir",
		"--key=":                                             "give one line",
		"--key k --escrow-recipient AGE-SECRET-KEY-1HIDDEN":  "private key",
		"--key k --health-port nowhere":                      "HOST:PORT",
		"--new-escrow-key DIR/a --local-key-file DIR/absent": "no such file",
	} {
		dir := filepath.Dir(testbed.WriteFile(t, "kept", []byte("kept")))
		testbed.Must(t, os.Symlink(dir+"/target", dir+"/link"))
		_, problem := ctl(t, exitBadInput,
			strings.Fields(strings.ReplaceAll("init --out DIR/config.yaml "+args, "DIR", dir))...)
		left, _ := os.ReadDir(dir)
		kept, _ := os.ReadFile(dir + "/kept")
		if !strings.Contains(problem, want) || strings.Contains(problem, "HIDDEN") || len(left) != 2 ||
			string(kept) != "kept" {
			t.Errorf("%q: want %q, got %q, and %v are left", args, want, problem, left)
		}
	}
}
