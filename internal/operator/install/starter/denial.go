package starter

import (
	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

const denialCosts = `What to do when this key's service denies access. Choose knowingly:
exit, wait: revoking the key locks the data, but one mistake in IAM or a policy
  stops reads and writes although another backend is healthy.
failover: the others serve on, so revoking this key alone locks nothing.`

// spellOutDenial writes the default onAccessDenied into the entry of each backend that
// can be denied, where there are several backends. parsed is what the entries say.
func spellOutDenial(entries []*yaml.Node, parsed []config.Backend) {
	if len(entries) < 2 {
		return
	}
	const key = "onAccessDenied"
	first := true
	for i, b := range parsed {
		if b.DecryptOnly || b.Escrow != nil {
			continue
		}
		switch {
		case b.OnAccessDenied != "":
		case first:
			entries[i].Content = append(entries[i].Content, commented(key, plain("exit"), denialCosts)...)
		default:
			entries[i].Content = append(entries[i].Content, commented(key, plain("failover"))...)
		}
		first = false
	}
}
