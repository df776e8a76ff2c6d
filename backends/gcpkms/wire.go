//go:build !awsonly

package gcpkms

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// maxReasons bounds an error's text.
const maxReasons = 8

// wire adds headers, bounds replies, and turns every failure into a *refusal or
// a *silence. So no redirect is followed, and the SDK sees nothing to retry.
type wire struct {
	through transport.Bounded
	header  http.Header
}

func newHTTPClient(through *http.Transport, header http.Header) *http.Client {
	return &http.Client{Transport: wire{transport.Bounded{Through: through}, header}}
}

func (w wire) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	maps.Copy(request.Header, w.header)
	response, err := w.through.RoundTrip(request)
	if err != nil {
		return nil, &silence{err}
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // The status alone will do.
	r := parseRefusal(response.StatusCode, body)
	r.fromMetadata = response.Header.Get("Metadata-Flavor") == "Google"
	return nil, r
}

// silence is a request that got no reply. It has no Unwrap method, because the
// metadata client retries on the causes that it finds.
type silence struct{ cause error }

func (*silence) Error() string { return "no reply" }

// transportCause returns the network's part in err, or nil.
func transportCause(err error) error {
	if s, silent := errors.AsType[*silence](err); silent {
		return cmp.Or(transport.Cause(s.cause), transport.ErrNoReply)
	}
	return transport.Cause(err)
}

// refusal is a reply with an error status. A server or proxy may echo a request,
// so the message is only ever matched, never quoted.
type refusal struct {
	status int
	// code is that of google.rpc.Status or of OAuth; a proxy's page has none.
	code string
	// reasons are those of each ErrorInfo, and the types of a PreconditionFailure's
	// violations. An external key manager's failure is the second of two.
	reasons []string
	// message is the whole body if that is not one of Google's error objects.
	message      string
	fromMetadata bool
}

func parseRefusal(status int, body []byte) *refusal {
	var oauth struct {
		Error       string
		Description string `json:"error_description"`
	}
	if json.Unmarshal(body, &oauth) == nil {
		return &refusal{status: status, code: symbol(oauth.Error), message: oauth.Description}
	}
	var rpc struct {
		Error struct {
			Status, Message string
			Details         []struct {
				Reason     string
				Violations []struct{ Type string }
			}
		}
	}
	_ = json.Unmarshal(body, &rpc) // What does not parse stays empty.
	r := &refusal{status: status, code: symbol(rpc.Error.Status), message: rpc.Error.Message}
	if r.code == "" {
		r.message = string(body)
	}
	for _, detail := range rpc.Error.Details {
		r.addReason(detail.Reason)
		for _, violation := range detail.Violations {
			r.addReason(violation.Type)
		}
	}
	return r
}

func (r *refusal) addReason(reason string) {
	if symbol(reason) != "" && !r.has(reason) && len(r.reasons) < maxReasons {
		r.reasons = append(r.reasons, reason)
	}
}

// has reports whether any of the reasons was given.
func (r *refusal) has(reasons ...string) bool {
	return slices.ContainsFunc(reasons, func(reason string) bool { return slices.Contains(r.reasons, reason) })
}

// symbol returns s if it is spelled like an error code, and so is safe to show.
func symbol(s string) string {
	if len(s) <= 63 &&
		(strings.Trim(s, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_") == "" || strings.Trim(s, "abcdefghijklmnopqrstuvwxyz_") == "") {
		return s
	}
	return ""
}

func (r *refusal) Error() string {
	switch {
	case r.code == "":
		return "HTTP " + strconv.Itoa(r.status)
	case len(r.reasons) == 0:
		return r.code
	}
	return r.code + " (" + strings.Join(r.reasons, ", ") + ")"
}

func (r *refusal) says(phrases ...string) bool {
	text := strings.ToLower(r.message)
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}
