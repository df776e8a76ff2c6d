package standin

import (
	"crypto"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"net"
	"time"
)

// RandomBytes returns n random bytes.
func RandomBytes(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}

// RandomHex returns n random bytes, in hex.
func RandomHex(n int) string { return hex.EncodeToString(RandomBytes(n)) }

// NewAEAD returns AES-GCM under a new key. It chooses its own nonces.
func NewAEAD() cipher.AEAD {
	block := Must(aes.NewCipher(RandomBytes(32)))
	return Must(cipher.NewGCMWithRandomNonce(block))
}

// NewRSA returns a new RSA-2048 key.
func NewRSA() *rsa.PrivateKey { return Must(rsa.GenerateKey(rand.Reader, 2048)) }

// NewCertificate is SelfSign with a new ECDSA key.
func NewCertificate(hosts ...string) tls.Certificate {
	return SelfSign(Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), hosts...)
}

// SelfSign returns a certificate that is its own CA. It suits a client, or a server at 127.0.0.1 or one of the hosts.
func SelfSign(key crypto.Signer, hosts ...string) tls.Certificate {
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: rand.Text()},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(0, 1, 0),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:    hosts,
		KeyUsage:    x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		IsCA:        true, BasicConstraintsValid: true,
	}
	der := Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

// CertificatePEM returns c as a file holds it, without its key.
func CertificatePEM(c tls.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]})
}

// KeyPEM returns a private key as a file holds it, in PKCS #8.
func KeyPEM(key crypto.PrivateKey) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: Must(x509.MarshalPKCS8PrivateKey(key))})
}
