package main_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// HyperShift lets a user change only the plugin's image. Its pod has a container for the active key and one for the
// backup key. Their token is minted by the API server that they serve, so it appears after they have started.
func TestHyperShiftPod(t *testing.T) {
	t.Parallel()
	const role = "kms-provider"
	c := newCloud(t)
	c.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
	shared := filepath.Dir(testbed.SocketPath(t))
	token := filepath.Join(shared, "token")
	profile := testbed.WriteFile(t, "credentials", fmt.Appendf(nil,
		"[default]\nrole_arn = %s\nweb_identity_token_file = %s\n", fakeaws.RoleARN(role), token))
	env := append(c.Env(),
		"AWS_SHARED_CREDENTIALS_FILE="+profile, "AWS_SDK_LOAD_CONFIG=true", "AWS_EC2_METADATA_DISABLED=true")

	containers := map[string]*testbed.Gateway{}
	for name, key := range map[string]fakeaws.Key{"active": c.key, "backup": c.CreateKey(fakeaws.KeySpec{})} {
		containers[key.ARN] = testbed.StartGateway(t, testbed.Options{
			Env: env, Socket: filepath.Join(shared, "awskms"+name+".sock"),
			Args: []string{"--key=" + key.ARN, "--region=" + fakeaws.Region},
		})
	}
	for _, g := range containers {
		g.Await("says what it waits for", g.Unhealthy(token))
		testbed.Must(t, g.Answers("/livez", http.StatusOK))
		if _, err := testbed.Dial(t, g.Socket).Encrypt(t.Context(), []byte(seed)); err == nil {
			t.Fatal("it encrypts with no token")
		}
	}

	testbed.Must(t, os.Rename(testbed.WriteFile(t, "minted", []byte(c.IssueToken(role))), token))
	for key, g := range containers {
		g.Await("passes HyperShift's liveness probe", g.Healthy)
		c.wantWrites(g.Socket, key, nil)
	}
}
