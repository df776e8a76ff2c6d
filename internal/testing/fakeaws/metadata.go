package fakeaws

import (
	"io"
	"net/http"
	"strings"
	"time"
)

// MetadataMode is who answers at the metadata address.
type MetadataMode int

const (
	// IMDSv2 is EC2's own service, with tokens required. It is the default.
	IMDSv2 MetadataMode = iota
	// Kube2iam lists the role by its ARN, needs no token for credentials, and
	// forwards other paths.
	Kube2iam
	// Kube2iamOld is a release of kube2iam whose token requests get HTTP 403.
	Kube2iamOld
	// Kiam needs no token for credentials, and hides all else, the region too.
	Kiam
)

const (
	tokenHeader     = "X-Aws-Ec2-Metadata-Token"                    //nolint:gosec // A name.
	tokenTTLHeader  = "X-Aws-Ec2-Metadata-Token-Ttl-Seconds"        //nolint:gosec // A name.
	credentialsPath = "/latest/meta-data/iam/security-credentials/" //nolint:gosec // A name.
	instanceID      = "i-0123456789abcdef0"
)

type instance struct {
	mode                MetadataMode
	role, region, token string
}

// SetMetadataMode changes who answers at the metadata address.
func (s *Server) SetMetadataMode(mode MetadataMode) { s.mu.Do(func() { s.instance.mode = mode }) }

// SetInstanceRole changes the role that the metadata service gives; "" is none.
// Credentials of the former role stay valid.
func (s *Server) SetInstanceRole(role string) { s.mu.Do(func() { s.instance.role = role }) }

// SetInstanceRegion changes the region that the metadata service reports.
func (s *Server) SetInstanceRegion(region string) { s.mu.Do(func() { s.instance.region = region }) }

// PodIdentityEnv returns the variables, to append to Env, that make the SDK ask
// the agent. tokenFile must hold a token from IssueToken.
func (s *Server) PodIdentityEnv(tokenFile string) []string {
	return []string{
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=" + s.URL(PodIdentity) + "/v1/credentials",
		"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=" + tokenFile,
	}
}

func metadataOp(r *http.Request) Op {
	path := r.URL.Path
	switch {
	case path == "/latest/api/token" && r.Method == http.MethodPut:
		return MetadataToken
	case path == credentialsPath || path+"/" == credentialsPath:
		return MetadataRole
	case strings.HasPrefix(path, credentialsPath):
		return MetadataCredentials
	}
	return MetadataOther
}

func (s *Server) serveMetadata(w http.ResponseWriter, r *http.Request) {
	op := metadataOp(r)
	if _, ok := s.admit(w, r, Metadata, op, AnyRegion); !ok {
		return
	}
	s.mu.Lock()
	host := s.instance
	s.mu.Unlock()
	listed := host.role
	if host.mode == Kube2iam {
		listed = RoleARN(host.role)
	}
	switch {
	case op == MetadataToken && host.mode == Kube2iamOld:
		w.WriteHeader(http.StatusForbidden)
	case op == MetadataToken:
		w.Header().Set(tokenTTLHeader, r.Header.Get(tokenTTLHeader))
		_, _ = io.WriteString(w, host.token)
	case host.mode == IMDSv2 && r.Header.Get(tokenHeader) != host.token:
		w.WriteHeader(http.StatusUnauthorized)
	case op == MetadataOther && host.mode != Kiam && r.URL.Path == "/latest/dynamic/instance-identity/document":
		writeJSON(w, http.StatusOK, map[string]string{
			"region": host.region, "accountId": Account, "instanceId": instanceID,
		})
	case op == MetadataOther && host.mode != Kiam && r.URL.Path == "/latest/meta-data/placement/region":
		_, _ = io.WriteString(w, host.region)
	case op == MetadataOther || host.role == "":
		http.NotFound(w, r)
	case op == MetadataRole:
		_, _ = io.WriteString(w, listed)
	case r.URL.Path == credentialsPath+listed:
		s.writeCredentials(w, host.role, instanceID)
	case host.mode == IMDSv2:
		http.NotFound(w, r)
	default:
		w.WriteHeader(http.StatusForbidden)
	}
}

func (s *Server) servePodIdentity(w http.ResponseWriter, r *http.Request) {
	if _, ok := s.admit(w, r, PodIdentity, PodIdentityCredentials, AnyRegion); !ok {
		return
	}
	s.mu.Lock()
	role, known := s.tokens[r.Header.Get("Authorization")]
	expired := s.tokensExpired
	s.mu.Unlock()
	if expired { // The agent checks this itself, and answers in plain text.
		http.Error(w, "Service account token failed basic claim validations: token is expired", http.StatusBadRequest)
		return
	}
	if !known {
		refuse("InvalidTokenException", "The token included in the request is not valid.").write(w, PodIdentity)
		return
	}
	s.writeCredentials(w, role, "eks-pod")
}

func (s *Server) writeCredentials(w http.ResponseWriter, role, session string) {
	s.mu.Lock()
	c := s.issue(role, session)
	s.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	writeJSON(w, http.StatusOK, map[string]string{
		"Code": "Success", "AccessKeyId": c.AccessKeyID, "SecretAccessKey": c.SecretAccessKey,
		"Token": c.SessionToken, "Expiration": c.Expiration.Format(time.RFC3339Nano),
	})
}
