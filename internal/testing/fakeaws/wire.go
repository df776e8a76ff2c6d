package fakeaws

import (
	"encoding/json"
	"encoding/xml"
	"net/http"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// apiError is an error reply.
type apiError struct {
	status        int
	code, message string
}

func refuse(code, message string) *apiError { return &apiError{http.StatusBadRequest, code, message} }

func (e *apiError) write(w http.ResponseWriter, service Service) {
	switch service {
	case KMS:
		writeJSON(w, e.status, map[string]string{"__type": e.code, "message": e.message})
	case STS:
		writeXML(w, e.status, struct {
			XMLName xml.Name `xml:"ErrorResponse"`
			Code    string   `xml:"Error>Code"`
			Message string   `xml:"Error>Message"`
		}{Code: e.code, Message: e.message})
	case PodIdentity:
		w.Header().Set("Content-Type", "application/json")
		writeJSON(w, e.status, map[string]string{"code": e.code, "message": e.message})
	default:
		http.Error(w, e.message, e.status)
	}
}

func writeJSON[T any](w http.ResponseWriter, status int, body T) {
	if w.Header().Get("Content-Type") == "" {
		w.Header().Set("Content-Type", "application/x-amz-json-1.1")
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func writeXML[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "text/xml")
	w.WriteHeader(status)
	_ = xml.NewEncoder(w).Encode(body)
}

// credentialScope reads "Credential=KEY/DATE/REGION/..." from a signed request.
func credentialScope(r *http.Request) (accessKey, region string) {
	_, scope, _ := strings.Cut(r.Header.Get("Authorization"), "Credential=")
	accessKey, scope, _ = strings.Cut(scope, "/")
	_, scope, _ = strings.Cut(scope, "/")
	region, _, _ = strings.Cut(scope, "/")
	return accessKey, region
}

func newUUID() string {
	h := standin.RandomHex(16)
	return h[:8] + "-" + h[8:12] + "-" + h[12:16] + "-" + h[16:20] + "-" + h[20:]
}

func partitionOf(region string) string {
	for _, p := range [...][2]string{
		{"cn-", "aws-cn"}, {"us-gov-", "aws-us-gov"}, {"eusc-", "aws-eusc"}, {"us-iso-", "aws-iso"},
		{"us-isob-", "aws-iso-b"}, {"eu-isoe-", "aws-iso-e"}, {"us-isof-", "aws-iso-f"},
	} {
		if strings.HasPrefix(region, p[0]) {
			return p[1]
		}
	}
	return "aws"
}
