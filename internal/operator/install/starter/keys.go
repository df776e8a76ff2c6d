package starter

import (
	"crypto/rand"
	"encoding/base64"
)

// Kind is a way to name a key on the command line.
type Kind struct {
	Flag string
	// Type is the backend's key in a config, and Setting what the flag's first word sets.
	Type, Setting string
	Usage         string
	// create, if set, makes a key in the file that the flag names. A config names that key by value.
	create func(path string) (value string, made File, err error)
}

// Kinds lists the key flags. Any other setting of a type follows from config.Provider.
func Kinds() []Kind {
	return []Kind{
		{"key", "aws", "key", "AWS KMS `KEY`: an id, ARN or alias", nil},
		{"vault-key", "vault", "key", "Vault Transit key, as `NAME,address=URL,tokenFile=FILE`", nil},
		{"gcp-key", "gcp", "key", "Google Cloud KMS key, by its resource `NAME`", nil},
		{
			"azure-key", "azure", "key",
			"Azure Key Vault key, as `URL,managedIdentity.clientId=ID` or with another login", nil,
		},
		{"pkcs11-key", "pkcs11", "key", "key in an HSM, as `LABEL,token=LABEL,moduleFile=FILE,pinFile=FILE`", nil},
		{"plugin-key", "plugin", "key", "another KMS plugin, as `NAME,socket=PATH`", nil},
		{"local-key-file", "local", "keyFile", "`FILE` with a local key, for trying out", nil},
		{"escrow-recipient", "escrow", "recipient", "age public `KEY` for escrow", nil},
		{"new-local-key", "local", "keyFile", "make a local key in `FILE`, and use it", newLocalKey},
		{
			"new-escrow-key", "escrow", "recipient",
			"make an escrow key, put its private half in `FILE`, and use its public half", newEscrowKey,
		},
	}
}

func newLocalKey(path string) (string, File, error) {
	secret := make([]byte, 32)
	rand.Read(secret)
	defer clear(secret)
	content := append(base64.StdEncoding.AppendEncode(nil, secret), '\n')
	defer clear(content)
	const purpose = "a local key; every node needs a copy, and data under it alone is lost with it"
	return path, File{path, purpose}, create(path, content, 0o600)
}
