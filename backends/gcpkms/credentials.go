//go:build !awsonly

package gcpkms

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/compute/metadata"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

const (
	scope     = "https://www.googleapis.com/auth/cloud-platform"
	checkFile = "check the file, and that the gateway's user may read it"
	// emailWait is short, since the account's name serves only messages.
	emailWait = 500 * time.Millisecond
)

// identity is an access token and what is known of it.
type identity struct {
	token                  string
	expiry                 time.Time
	principal, source      string
	quotaProject, universe string
}

// acquire follows the order of application default credentials. The SDK's own
// search would not do: it probes for a metadata server once in a process, and
// so never finds one that was slow at boot.
func acquire(ctx context.Context, configured string) (identity, error) {
	id := identity{quotaProject: os.Getenv("GOOGLE_CLOUD_QUOTA_PROJECT")}
	var failure *backends.Error
	if file := cmp.Or(configured, os.Getenv("GOOGLE_APPLICATION_CREDENTIALS"), gcloudFile()); file != "" {
		failure = id.fromFile(ctx, file)
	} else {
		failure = id.fromMetadata(ctx)
	}
	if failure == nil && !transport.IsWord(id.token) {
		failure = &backends.Error{Err: errMalformed, Cure: checkPath}
	}
	if failure != nil {
		failure.Action, failure.Principal = "get an access token from "+id.source, id.principal
		return identity{}, failure
	}
	return id, nil
}

// gcloudFile returns what `gcloud auth application-default login` wrote, or "".
func gcloudFile() string {
	home, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	file := filepath.Join(home, ".config", "gcloud", "application_default_credentials.json")
	if _, err := os.Stat(file); err != nil {
		return ""
	}
	return file
}

// description is the part of a credentials file that holds no secret.
type description struct {
	Type          credentials.CredType `json:"type"`
	Email         string               `json:"client_email"`
	Audience      string               `json:"audience"`
	Impersonation string               `json:"service_account_impersonation_url"`
	QuotaProject  string               `json:"quota_project_id"`
	Universe      string               `json:"universe_domain"`
	Source        struct {
		Certificate *struct{} `json:"certificate"`
	} `json:"credential_source"`
}

func (d description) principal() string {
	if account, ok := strings.CutSuffix(d.Impersonation, ":generateAccessToken"); ok {
		return path.Base(account)
	}
	return cmp.Or(d.Email, d.Audience)
}

// fromFile builds the SDK's credentials anew, so no cache of theirs survives. A
// bad file is an outage, because an agent may be about to write it.
func (id *identity) fromFile(ctx context.Context, file string) *backends.Error {
	id.source = "the credentials in " + file
	text, err := secretfile.Read(file)
	if err != nil {
		return &backends.Error{Err: err, Cure: checkFile}
	}
	const cure = "give a service account's JSON key, " +
		"or the output of `gcloud iam workload-identity-pools create-cred-config`"
	var d description
	if json.Unmarshal([]byte(text), &d) != nil || d.Type == "" {
		return fail.Outage("the file is not a JSON object with a type", cure)
	}
	id.principal, id.universe, id.quotaProject = d.principal(), d.Universe, cmp.Or(id.quotaProject, d.QuotaProject)

	options := &credentials.DetectOptions{Scopes: []string{scope}, DisableAsyncRefresh: true, Logger: silent()}
	// X.509 federation needs the SDK's own HTTP client, which has the certificate.
	if d.Source.Certificate == nil {
		through := transport.New(nil)
		through.DisableKeepAlives = true
		options.Client = newHTTPClient(through, nil)
	}
	creds, err := credentials.NewCredentialsFromJSON(d.Type, []byte(text), options)
	if err != nil {
		return &backends.Error{Err: fmt.Errorf("the file cannot be used: %w", err), Cure: cure}
	}
	token, err := creds.Token(ctx)
	if err != nil {
		return sortToken(err)
	}
	id.token, id.expiry = token.Value, token.Expiry
	return nil
}

func (id *identity) fromMetadata(ctx context.Context) *backends.Error {
	id.source = "the metadata server"
	through := transport.New(nil)
	through.Proxy, through.DisableKeepAlives = nil, true
	server := metadata.NewWithOptions(&metadata.Options{Client: newHTTPClient(through, nil), Logger: silent()})

	began := time.Now()
	text, err := server.GetWithContext(ctx, "instance/service-accounts/default/token")
	if err != nil {
		return sortMetadata(err)
	}
	var reply struct {
		Token   string `json:"access_token"`
		Seconds int32  `json:"expires_in"`
	}
	if json.Unmarshal([]byte(text), &reply) != nil || reply.Seconds <= 0 {
		return sortMetadata(errMalformed)
	}
	id.token, id.expiry = reply.Token, began.Add(time.Duration(reply.Seconds)*time.Second)

	ctx, cancel := context.WithTimeout(ctx, emailWait)
	defer cancel()
	email, err := server.EmailWithContext(ctx, "default")
	if err == nil && transport.IsWord(email) && len(email) <= 254 && !strings.Contains(email, id.token) {
		id.principal = email
	}
	return nil
}
