package node

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// InForce says whether an API server that began at started runs file. view is zero if its /metrics are closed.
// The answer is never no: a file that is not in force leaves unknown which one is.
func InForce(file *encryptionfile.File, started time.Time, view servermetrics.View) (v verdict.Verdict) {
	const cure = "restart kube-apiserver, or wait for its automatic reload"
	if !view.StartedBy.IsZero() && view.StartedBy.Before(started) {
		started = view.StartedBy // The clock has stepped forward since.
	}
	switch {
	case view.ConfigHash == servermetrics.Hash(string(file.Text)):
		v.Saw("the API server's /metrics show the hash of " + file.Path)
	case view.ConfigHash != "":
		v.Doubt(fmt.Sprintf("the API server runs another EncryptionConfiguration than %s; %s", file.Path, cure))
	case file.Changed.Before(started), file.Changed.Before(view.Reloaded):
		v.Saw(file.Path + " has not changed since the API server read it")
	default:
		v.Doubt(fmt.Sprintf("%s has changed since the API server is known to have read it; %s", file.Path, cure))
	}
	return v
}

// StartOf returns when the API server of this machine that shows view began, or zero if that does not show.
// The metric counts from a boot time in whole seconds.
func StartOf(view servermetrics.View) time.Time {
	if view.Started == 0 {
		return time.Time{}
	}
	return time.UnixMilli(int64(view.Started * 1000)).Add(time.Duration(bootTime().Nanosecond()) + tick)
}

// IsLocal reports whether host is an address or a name of this machine.
func IsLocal(ctx context.Context, host string) bool {
	addresses, _ := net.DefaultResolver.LookupIP(ctx, "ip", host) // A name that has none is not this machine's.
	own, _ := net.InterfaceAddrs()
	return len(addresses) == 1 && slices.ContainsFunc(own, func(address net.Addr) bool {
		network, ok := address.(*net.IPNet)
		return ok && network.IP.Equal(addresses[0])
	}) || len(addresses) > 0 && addresses[0].IsLoopback()
}
