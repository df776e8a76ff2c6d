package fakegcp

import (
	"bytes"
	"hash/crc32"
	"net/http"
	"regexp"
	"strings"

	"cloud.google.com/go/kms/apiv1/kmspb"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// route turns a method's google.api.http rule into a pattern that captures the
// resource's name.
func route(method protoreflect.Name) *regexp.Regexp {
	options := kmspb.File_google_cloud_kms_v1_service_proto.Services().ByName("KeyManagementService").
		Methods().ByName(method).Options()
	rule := proto.GetExtension(options, annotations.E_Http).(*annotations.HttpRule)
	wildcards := strings.NewReplacer("{name=", "(", "}", ")", "**", ".+", "*", "[^/]+")
	return regexp.MustCompile("^" + wildcards.Replace(rule.GetPost()) + "$")
}

func (s *Server) kmsRoutes() handler {
	methods := []struct {
		path       *regexp.Regexp
		permission string
		serve      func(*key, []byte) reply
	}{
		{route("Encrypt"), "useToEncrypt", s.encrypt},
		{route("Decrypt"), "useToDecrypt", s.decrypt},
	}
	return func(r *http.Request, body []byte) reply {
		for _, method := range methods {
			match := method.path.FindStringSubmatch(r.URL.Path)
			if match == nil {
				continue
			}
			if refusal, ok := s.authorize(r, "cloudkms.cryptoKeyVersions."+method.permission, match[1]); !ok {
				return refusal
			}
			if k := s.keys[match[1]]; k != nil {
				return method.serve(k, body)
			}
			return rpcError(codes.NotFound, "", "CryptoKey "+match[1]+" not found.")
		}
		return reply{http.StatusNotFound, "no such method"}
	}
}

func (s *Server) encrypt(k *key, body []byte) reply {
	request := &kmspb.EncryptRequest{}
	if err := protojson.Unmarshal(body, request); err != nil {
		return rpcError(codes.InvalidArgument, "", "Invalid JSON payload received.")
	}
	sum, v := s.transit(FlipRequest, DropRequestChecksum, request.Plaintext, request.PlaintextCrc32C), k.primary()
	switch {
	case mismatch(request.Plaintext, sum):
		return badChecksum("plaintext")
	case v.state != Enabled:
		return v.notEnabled()
	}
	ciphertext := v.seal(request.Plaintext, request.AdditionalAuthenticatedData)
	return success(&kmspb.EncryptResponse{
		Name:                    v.name,
		Ciphertext:              ciphertext,
		VerifiedPlaintextCrc32C: sum != nil,
		ProtectionLevel:         kmspb.ProtectionLevel_SOFTWARE,
		CiphertextCrc32C:        s.transit(FlipReply, DropReplyChecksum, ciphertext, checksum(ciphertext)),
	})
}

func (s *Server) decrypt(k *key, body []byte) reply {
	request := &kmspb.DecryptRequest{}
	if err := protojson.Unmarshal(body, request); err != nil {
		return rpcError(codes.InvalidArgument, "", "Invalid JSON payload received.")
	}
	sum := s.transit(FlipRequest, DropRequestChecksum, request.Ciphertext, request.CiphertextCrc32C)
	if mismatch(request.Ciphertext, sum) {
		return badChecksum("ciphertext")
	}
	for _, v := range k.versions {
		box, ok := bytes.CutPrefix(request.Ciphertext, v.id)
		if !ok {
			continue
		}
		if v.state != Enabled {
			return v.notEnabled()
		}
		if plaintext, err := v.aead.Open(nil, nil, box, request.AdditionalAuthenticatedData); err == nil {
			return success(&kmspb.DecryptResponse{
				Plaintext: plaintext, UsedPrimary: v == k.primary(), ProtectionLevel: kmspb.ProtectionLevel_SOFTWARE,
				PlaintextCrc32C: s.transit(FlipReply, DropReplyChecksum, plaintext, checksum(plaintext)),
			})
		}
	}
	return rpcError(codes.InvalidArgument, "", "Decryption failed: the ciphertext is invalid.")
}

// transit applies the present damage, if it is flip or drop, to data and its sum.
func (s *Server) transit(flip, drop Damage, data []byte, sum *wrapperspb.Int64Value) *wrapperspb.Int64Value {
	switch damage := s.faults[KMS].damage; {
	case damage == flip && len(data) > 0:
		data[len(data)-1] ^= 1
	case damage == drop:
		return nil
	}
	return sum
}

func checksum(data []byte) *wrapperspb.Int64Value {
	return wrapperspb.Int64(int64(crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))))
}

func mismatch(data []byte, sum *wrapperspb.Int64Value) bool {
	return sum != nil && sum.Value != checksum(data).Value
}

func badChecksum(field string) reply {
	return rpcError(codes.InvalidArgument, "INVALID_CHECKSUM",
		"The checksum in field "+field+"_crc32c did not match the data in field "+field+".")
}

func (v *version) notEnabled() reply {
	var reason string
	if v.state == Disabled {
		reason = "KEY_DISABLED"
	}
	return rpcError(codes.FailedPrecondition, reason, v.name+" is not enabled, current state is: "+v.state.String()+".")
}

func success(message proto.Message) reply {
	return reply{http.StatusOK, string(standin.Must(protojson.Marshal(message)))}
}
