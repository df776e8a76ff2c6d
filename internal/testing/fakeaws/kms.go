package fakeaws

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// A blob is the byte 0x01, the key id, the index of the material, and the
// sealed plaintext, which is bound to all of those and to the context.
const (
	idSize       = 36
	headerSize   = 1 + idSize + 4
	maxPlaintext = 4096
	maxBlob      = 6144
	maxRequest   = 1 << 20
	algorithm    = "SYMMETRIC_DEFAULT"
)

type kmsRequest struct {
	KeyID                     string `json:"KeyId"`
	Plaintext, CiphertextBlob []byte
	EncryptionContext         map[string]string
	DryRun                    bool
	DryRunModifiers           []string
}

type kmsReply struct {
	KeyID                     string `json:"KeyId"`
	KeyMaterialID             string `json:"KeyMaterialId,omitempty"`
	Plaintext, CiphertextBlob []byte `json:",omitempty"`
	EncryptionAlgorithm       string
}

func (s *Server) serveKMS(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(io.LimitReader(r.Body, maxRequest))
	op := Op("kms:" + strings.TrimPrefix(r.Header.Get("X-Amz-Target"), "TrentService."))
	_, region := credentialScope(r)
	var in kmsRequest
	err = cmp.Or(err, json.Unmarshal(body, &in))
	s.recordKey(in)
	fault, ok := s.admit(w, r, KMS, op, region)
	if !ok {
		return
	}
	latency := s.latencyIn(region)
	if latency > 0 && !pause.For(r.Context(), latency) {
		return
	}
	var out kmsReply
	who, refusal := s.authenticate(r, KMS)
	switch {
	case refusal != nil:
	case err != nil:
		refusal = refuse("SerializationException", "The request is not valid JSON.")
	case fault.kind == denial:
		refusal = who.denial("AccessDeniedException", op, in.KeyID)
	default:
		out, refusal = s.answerKMS(who, op, in)
	}
	if refusal != nil {
		refusal.write(w, KMS)
		return
	}
	if fault.kind == wrongPlaintext && len(out.Plaintext) > 0 {
		out.Plaintext[len(out.Plaintext)-1] ^= 1
	}
	writeJSON(w, http.StatusOK, out)
}

func (s *Server) answerKMS(who caller, op Op, in kmsRequest) (kmsReply, *apiError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case op == Encrypt:
		return s.encrypt(who, in)
	case op == Decrypt && in.DryRun && slices.Contains(in.DryRunModifiers, "IGNORE_CIPHERTEXT"):
		// KMS answers a dry run with an error even when all is well.
		_, refusal := s.usableKey(who, op, in.KeyID)
		return kmsReply{}, cmp.Or(refusal, refuse("DryRunOperationException", "The dry run has passed."))
	case op == Decrypt:
		return s.decrypt(who, in)
	}
	return kmsReply{}, who.denial("AccessDeniedException", op, in.KeyID)
}

// encrypt needs s.mu, as do the methods below.
func (s *Server) encrypt(who caller, in kmsRequest) (kmsReply, *apiError) {
	key, refusal := s.usableKey(who, Encrypt, in.KeyID)
	refusal = cmp.Or(checkLength("plaintext", in.Plaintext, maxPlaintext), refusal)
	if refusal != nil {
		return kmsReply{}, refusal
	}
	index := len(key.secret.materials) - 1
	header := append([]byte{1}, key.secret.id...)
	header = binary.BigEndian.AppendUint32(header, uint32(index)) //nolint:gosec // A count of rotations.
	blob := key.secret.materials[index].aead.Seal(header, nil, in.Plaintext, associated(header, in.EncryptionContext))
	return kmsReply{KeyID: key.arn, CiphertextBlob: blob, EncryptionAlgorithm: algorithm}, nil
}

func (s *Server) decrypt(who caller, in kmsRequest) (kmsReply, *apiError) {
	blob := in.CiphertextBlob
	key, refusal := s.keyOfBlob(who, in.KeyID, blob)
	refusal = cmp.Or(checkLength("ciphertextBlob", blob, maxBlob), refusal)
	if refusal != nil {
		return kmsReply{}, refusal
	}
	index := int64(binary.BigEndian.Uint32(blob[1+idSize:]))
	if index >= int64(len(key.secret.materials)) {
		return kmsReply{}, refuse("InvalidCiphertextException", "")
	}
	m := key.secret.materials[index]
	plaintext, err := m.aead.Open(nil, nil, blob[headerSize:], associated(blob[:headerSize], in.EncryptionContext))
	if err != nil {
		return kmsReply{}, refuse("InvalidCiphertextException", "")
	}
	return kmsReply{KeyID: key.arn, KeyMaterialID: m.id, Plaintext: plaintext, EncryptionAlgorithm: algorithm}, nil
}

// usableKey finds a named key, and checks that the caller may use it.
func (s *Server) usableKey(who caller, op Op, name string) (*regionalKey, *apiError) {
	key, refusal := s.resolve(who, name)
	if refusal != nil {
		return nil, refusal
	}
	return key, s.checkUse(who, op, key)
}

// keyOfBlob finds a blob's key in the caller's region, checks it against keyID
// if that is given, and checks that the caller may decrypt with it.
func (s *Server) keyOfBlob(who caller, keyID string, blob []byte) (*regionalKey, *apiError) {
	if len(blob) < headerSize || blob[0] != 1 || s.secrets[string(blob[1:1+idSize])] == nil {
		return nil, refuse("InvalidCiphertextException", "")
	}
	key := s.secrets[string(blob[1:1+idSize])].regions[who.region]
	var pinned *regionalKey
	if keyID != "" {
		var refusal *apiError
		pinned, refusal = s.resolve(who, keyID)
		if refusal != nil {
			return nil, refusal
		}
	}
	if key == nil || key.state == Deleted {
		return nil, refuse("AccessDeniedException", "The ciphertext refers to a customer master key "+
			"that does not exist, does not exist in this region, or you are not allowed to access.")
	}
	if pinned != nil && pinned != key {
		return nil, refuse("IncorrectKeyException",
			"The key ID in the request does not identify a CMK that can perform this operation.")
	}
	return key, s.checkUse(who, Decrypt, key)
}

// resolve finds a key by id, alias or ARN.
func (s *Server) resolve(who caller, name string) (*regionalKey, *apiError) {
	switch {
	case strings.HasPrefix(name, "alias/"):
		name = kmsARN(who.region, Account, name)
	case !strings.HasPrefix(name, "arn:"):
		name = kmsARN(who.region, Account, "key/"+name)
	case !strings.Contains(name, ":kms:"+who.region+":"):
		return nil, refuse("NotFoundException", "Invalid arn "+who.region)
	}
	key := s.keys[name]
	if key == nil || key.state == Deleted {
		return nil, refuse("NotFoundException", "Key '"+name+"' does not exist")
	}
	return key, nil
}

// checkUse applies the caller's rights and the key's state.
func (s *Server) checkUse(who caller, op Op, key *regionalKey) *apiError {
	denied := s.denied[permission{who.role, op}] || slices.Contains(key.denied, op)
	switch {
	case denied && s.hidesDeniedKeys:
		return refuse("AccessDeniedException",
			"User: "+who.arn()+" is not authorized to perform: "+string(op)+" on this resource")
	case denied:
		return who.denial("AccessDeniedException", op, key.arn)
	case key.state == Disabled:
		return refuse("DisabledException", key.arn+" is disabled.")
	case key.state == PendingDeletion:
		return refuse("KMSInvalidStateException", key.arn+" is pending deletion.")
	}
	return nil
}

func checkLength(field string, value []byte, limit int) *apiError {
	if len(value) > 0 && len(value) <= limit {
		return nil
	}
	return refuse("ValidationException", "1 validation error detected: Value at '"+field+
		"' failed to satisfy constraint: Member must have length between 1 and "+strconv.Itoa(limit))
}

func associated(header []byte, context map[string]string) []byte {
	data := slices.Clone(header)
	for _, name := range slices.Sorted(maps.Keys(context)) {
		data = strconv.AppendQuote(strconv.AppendQuote(data, name), context[name])
	}
	return data
}
