package agent

import (
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

// differs ignores times, and the wording of errors, which may name a new request each time.
func differs(a, b cluster.Report) bool { return !reflect.DeepEqual(essence(a), essence(b)) }

func essence(r cluster.Report) cluster.Report {
	r.At, r.Server.PolledAt, r.Server.SeenAt = time.Time{}, time.Time{}, time.Time{}
	r.Peers.Failed = maps.Clone(r.Peers.Failed)
	for _, text := range []*string{
		&r.Gateway.Trouble, &r.Server.EncryptError, &r.Server.MetricsError, &r.Server.Unready,
		&r.Server.Encryption.Unknown, &r.Peers.Error,
	} {
		if *text != "" {
			*text = "set"
		}
	}
	for id := range r.Peers.Failed {
		r.Peers.Failed[id] = ""
	}
	r.Gateway.Alarms = slices.Clone(r.Gateway.Alarms)
	for i := range r.Gateway.Alarms {
		r.Gateway.Alarms[i].Message = ""
	}
	return r
}
