package unlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// EscrowAdvice explains a failure of Open that the right escrow key would cure,
// in the same words for every value of that key. For any other it returns "".
func (k *Keys) EscrowAdvice(ctx context.Context, v stored.Value, failure error) string {
	if v.Header == nil || errors.Is(failure, errDamaged) {
		return ""
	}
	var given, wanted []string
	for _, b := range k.Backends {
		if b.Escrow != nil {
			given = append(given, b.Type+":"+b.Key)
		}
	}
	for i, slot := range v.Header.Slots {
		if slices.ContainsFunc(k.Backends, func(b *Backend) bool { return b.Escrow != nil && b.Claims(ctx, v, i) }) {
			return ""
		} else if slot.Type == escrow.Type {
			wanted = append(wanted, readpath.Label(slot))
		}
	}
	switch labels := strings.Join(wanted, " or "); {
	case len(wanted) == 0:
		return ""
	case len(given) == 0:
		return "no escrow key is given; give --escrow-identity with the private key of " + labels +
			", or --config with a backend that still works"
	default:
		return fmt.Sprintf("--escrow-identity is the wrong key: it holds %s; give the private key of %s",
			strings.Join(given, " and "), labels)
	}
}
