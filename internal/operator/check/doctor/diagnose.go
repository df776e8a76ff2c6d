package doctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

const setClock = "set this node's clock, and keep it right with NTP"

// diagnose names the cause of a backend's failure, and its cure. It knows no
// vendor: only the standard library's errors and backends.Error.
func diagnose(err error, acquiring bool) (check, cure string) {
	e := backends.AsError(err)
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		if dns.IsNotFound {
			return "dns", "correct the name " + dns.Name +
				" (or the region in it), or add it to the node's DNS; cluster DNS is not used"
		}
		return "dns", "make the name servers in this node's /etc/resolv.conf answer; cluster DNS is not used"
	}
	if check, cure := diagnoseTLS(err, e.Cure); check != "" {
		return check, cure
	}
	_, unreached := errors.AsType[*net.OpError](err)
	switch {
	case e.ClockSkew:
		return "clock", setClock
	case e.Kind == backends.KeyUnusable:
		return "key-state", cmp.Or(e.Cure, "check that the key exists and is enabled")
	case e.BadCredentials:
		return "credentials", cmp.Or(e.Cure, "renew the credentials")
	case e.Kind == backends.Denied:
		return "permission", cmp.Or(e.Cure, "allow this principal to encrypt and decrypt with the key")
	case acquiring:
		return "credentials", cmp.Or(e.Cure, "give the gateway credentials, and check that their source answers")
	case e.Kind == backends.BadRequest:
		return "round-trip", "check that the endpoint is the real service, and that each replica holds the same key"
	case unreached || errors.Is(err, context.DeadlineExceeded):
		return "network", cmp.Or(e.Cure,
			"check the endpoint, and that routes, firewalls and proxy settings let this node reach it")
	case e.Throttled:
		return "service", cmp.Or(e.Cure, "raise the service's request quota")
	}
	return "service", cmp.Or(e.Cure, "check the service's health, and run doctor again")
}

// diagnoseTLS returns no check unless a handshake failed. trustCure is the
// backend's, which knows where its CA is set.
func diagnoseTLS(err error, trustCure string) (check, cure string) {
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		if invalid.Cert != nil && time.Now().Before(invalid.Cert.NotBefore) {
			return "clock", setClock
		}
		return "tls", "renew the server's certificate, unless this node's clock is ahead"
	}
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return "tls", "reach the server by a name that its certificate covers"
	}
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	if _, unknown := errors.AsType[x509.UnknownAuthorityError](err); unknown || unverified {
		return "tls", cmp.Or(trustCure, "add the CA of the server's certificate to the roots that the gateway trusts")
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok || errors.Is(err, http.ErrSchemeMismatch) {
		return "tls", "give the port on which the server speaks TLS"
	}
	// This is how crypto/tls reports the peer's alert.
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return "tls", "give a client certificate that the server accepts, and check that it speaks TLS 1.2 or later"
	}
	return "", ""
}

// describe is err without the cure, which a finding holds apart.
func describe(err error) string {
	e := *backends.AsError(err)
	e.Cure = ""
	return e.Error()
}
