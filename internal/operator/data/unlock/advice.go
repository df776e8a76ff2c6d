package unlock

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const escrowType = "escrow"

// EscrowAdvice explains a failure of Open that the right escrow key would cure,
// in the same words for every value of that key. For any other it returns "".
func (k *Keys) EscrowAdvice(v stored.Value, failure error) string {
	if v.Header == nil || errors.Is(failure, errDamaged) {
		return ""
	}
	i := slices.IndexFunc(k.Backends, func(b *Backend) bool { return b.Type == escrowType && !b.WrapOnly })
	var wanted []string
	for _, slot := range v.Header.Slots {
		if i >= 0 && k.Backends[i].Holds(slot) {
			return ""
		} else if slot.Type == escrowType {
			wanted = append(wanted, readpath.Label(slot))
		}
	}
	switch labels := strings.Join(wanted, " or "); {
	case len(wanted) == 0:
		return ""
	case i < 0:
		return "no escrow key is given; give --escrow-identity with the private key of " + labels +
			", or --config with a backend that still works"
	default:
		return fmt.Sprintf("--escrow-identity is the wrong key: it holds %s:%s; give the private key of %s",
			escrowType, k.Backends[i].Key, labels)
	}
}
