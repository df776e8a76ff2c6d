package node

import (
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// InForce says whether an API server that began at started runs file. view is zero if its /metrics are closed.
// The answer is never no: a file that is not in force leaves unknown which one is.
func InForce(file *encryptionfile.File, started time.Time, view servermetrics.View) (v verdict.Verdict) {
	const cure = "restart kube-apiserver, or wait for its automatic reload"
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
