package fakeaws

import (
	"net/http"
	"path"
	"slices"
)

// Op is an operation. Those of KMS and STS are spelt as IAM actions.
type Op string

// The operations.
const (
	Encrypt                   Op = "kms:Encrypt"
	Decrypt                   Op = "kms:Decrypt"
	GetCallerIdentity         Op = "sts:GetCallerIdentity"
	AssumeRole                Op = "sts:AssumeRole"
	AssumeRoleWithWebIdentity Op = "sts:AssumeRoleWithWebIdentity"
	MetadataToken             Op = "metadata:Token"
	MetadataRole              Op = "metadata:Role"
	MetadataCredentials       Op = "metadata:Credentials" //nolint:gosec // A name.
	MetadataOther             Op = "metadata:Other"
	PodIdentityCredentials    Op = "agent:Credentials" //nolint:gosec // A name.
)

// AnyRegion stands for every region, and for requests that are not signed.
const AnyRegion = ""

type callScope struct {
	op     Op
	region string
}

// Calls counts the requests that arrived, whatever became of them. A request's
// region is the one that it was signed for.
func (s *Server) Calls(op Op, region string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[callScope{op, region}]
}

// Connections counts the connections that a service has accepted.
func (s *Server) Connections(service Service) int { return int(s.servers[service].Accepted.Load()) }

// OpenConnections counts those of a service's connections that are still open.
func (s *Server) OpenConnections(service Service) int {
	closed := int(s.servers[service].Closed.Load())
	return s.Connections(service) - closed
}

// LastHeader returns the header of the latest request for op, or nil.
func (s *Server) LastHeader(op Op) http.Header {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.headers[op].Clone()
}

// SessionNames returns the name of each session that STS has granted, in order.
func (s *Server) SessionNames() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.sessionNames)
}

func (s *Server) record(op Op, region string, header http.Header) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls[callScope{op, AnyRegion}]++
	if region != AnyRegion {
		s.calls[callScope{op, region}]++
	}
	s.headers[op] = header
}

// CallsFor counts the requests that named a key by its id or ARN, or held a ciphertext of it.
func (s *Server) CallsFor(key Key) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.callsByKey[key.ID]
}

func (s *Server) recordKey(in kmsRequest) {
	id := path.Base(in.KeyID)
	if len(in.CiphertextBlob) >= headerSize {
		id = string(in.CiphertextBlob[1 : 1+idSize])
	}
	s.mu.Do(func() { s.callsByKey[id]++ })
}
