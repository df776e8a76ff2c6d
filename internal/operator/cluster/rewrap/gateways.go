package rewrap

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
)

const statusTimeout = 10 * time.Second

// gateways maps each socket to the key_id that it had when the run began.
type gateways map[string]string

func findGateways(ctx context.Context, sockets []string) (gateways, error) {
	all := gateways{}
	for _, socket := range sockets {
		keyID, err := fullKeyID(ctx, socket)
		if err != nil {
			return nil, err
		}
		all[socket] = keyID
	}
	return all, nil
}

// fullKeyID returns the key_id of a gateway that serves with all its slots.
func fullKeyID(ctx context.Context, socket string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	s, err := admin.GetStatus(ctx, socket)
	if err != nil {
		return "", fmt.Errorf(`%w (--socket "" checks no gateway)`, err)
	}
	if err := admin.WritesWhole(s); err != nil {
		return "", fmt.Errorf("a write now could lower an object's protection: %w", err)
	}
	return s.GetKeyId(), nil
}

// check fails once a gateway is gone, short of slots, or on another key.
func (g gateways) check(ctx context.Context) error {
	for socket, was := range g {
		if now, err := fullKeyID(ctx, socket); err != nil {
			return err
		} else if now != was {
			return fmt.Errorf("the gateway on %s went from key_id %s to %s; run this again once the key has settled",
				socket, was, now)
		}
	}
	return nil
}

func (g gateways) keyIDs() []string { return slices.Compact(slices.Sorted(maps.Values(g))) }
