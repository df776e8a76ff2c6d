// Package check tests any KMS plugin against what kube-apiserver demands of it.
package check

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/timeout"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

const reportIt = "report this to the plugin's makers, and do not store data through it"

// run is one examination of a plugin.
type run struct {
	plugin   kmsclient.Plugin
	v1       bool
	findings []verdict.Finding
}

// Plugin examines the plugin on socket, with a limit on each call. It stops at a failure that would make
// the later checks meaningless.
func Plugin(ctx context.Context, socket string, v1 bool, limit time.Duration) []verdict.Finding {
	r, ctx := &run{v1: v1}, kmsclient.AsTrial(ctx)
	conn, err := kmsclient.Dial(socket, grpc.WithUnaryInterceptor(timeout.UnaryClientInterceptor(limit)))
	if err == nil {
		defer conn.Close()
		err = kmsclient.Reach(ctx, socket)
	}
	if !r.demand("socket", "accepts connections", err, "give the socket that the EncryptionConfiguration names") {
		return r.findings
	}
	r.plugin = kmsclient.New(conn, v1)
	if keyID, ok := r.status(ctx); ok {
		r.data(ctx, keyID)
	}
	return r.findings
}

// demand records a check that the API server relies on, and reports whether it held.
func (r *run) demand(name, held string, err error, cure string) bool {
	return r.record(verdict.Fail, name, held, err, cure)
}

func (r *run) record(otherwise verdict.Result, name, held string, err error, cure string) bool {
	f := verdict.Finding{Check: name, Result: verdict.OK, Detail: held}
	if err != nil {
		f.Result, f.Detail, f.Cure = otherwise, err.Error(), cure
	}
	r.findings = append(r.findings, f)
	return err == nil
}

// cureOfCall says what to do about a call that failed.
func cureOfCall(err error) string {
	switch status.Code(err) {
	case codes.Unimplemented:
		return "try the other --kms-version, and set the provider's apiVersion to match"
	case codes.DeadlineExceeded:
		return "find out what the plugin waits for, or raise the provider's timeout"
	}
	return "read the plugin's log, and check its credentials and key"
}

func (r *run) status(ctx context.Context) (keyID string, ok bool) {
	reply, err := r.plugin.Status(ctx)
	if !r.demand("status", "answers", err, cureOfCall(err)) {
		return "", false
	}
	version := reply.GetVersion()
	known := version == "v2" || version == "v2beta1"
	if r.v1 {
		known = version == kmsclient.V1Version
	}
	ok = r.demand("version", version,
		unless(known, fmt.Sprintf("%.40q is not a version of this API", version)), reportIt)
	if r.v1 {
		return "", ok
	}
	ok = r.demand("healthz", "ok",
		unless(reply.GetHealthz() == "ok", fmt.Sprintf(`%.500q instead of "ok"`, reply.GetHealthz())),
		cureOfCall(nil)) && ok
	_, err = kmsv2.ValidateKeyID(reply.GetKeyId())
	return reply.GetKeyId(), r.demand("key-id", reply.GetKeyId(), err, reportIt) && ok
}

func unless(held bool, problem string) error {
	if held {
		return nil
	}
	return errors.New(problem)
}
