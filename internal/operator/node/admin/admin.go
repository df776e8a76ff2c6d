// Package admin calls a running gateway's admin service.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// ErrNoGateway says that some other plugin answers.
var ErrNoGateway = errors.New("is not kms-gateway, or is too old a release for this")

// Status is a keyring's state. admin.proto explains the fields.
type Status = *adminpb.GetStatusResponse

// WritesWhole fails unless a keyring serves, with a slot for every writing backend.
func WritesWhole(s Status) error {
	switch {
	case s.GetError() != "":
		return fmt.Errorf("the gateway on %s cannot serve: %s", s.GetListen(), s.GetError())
	case s.GetSlots() < s.GetConfiguredSlots():
		return fmt.Errorf("the gateway on %s writes under %d of %d slots; mend the backend that has none",
			s.GetListen(), s.GetSlots(), s.GetConfiguredSlots())
	}
	return nil
}

// GetStatus describes the keyring behind socket.
func GetStatus(ctx context.Context, socket string) (s Status, err error) {
	err = call(ctx, socket, func(c adminpb.AdminServiceClient) (err error) {
		s, err = c.GetStatus(ctx, &adminpb.GetStatusRequest{})
		return err
	})
	return s, err
}

// Reload has the gateway behind socket read its config file again. A dry run changes nothing.
func Reload(ctx context.Context, socket string, dryRun bool) error {
	var stranded []*adminpb.StrandedKey
	err := call(ctx, socket, func(c adminpb.AdminServiceClient) error {
		if dryRun {
			reply, err := c.TryReload(ctx, &adminpb.TryReloadRequest{})
			stranded = reply.GetStranded()
			return err
		}
		reply, err := c.Reload(ctx, &adminpb.ReloadRequest{})
		stranded = reply.GetStranded()
		return err
	})
	if len(stranded) > 0 {
		return fmt.Errorf("the file strands the data under %s, and this gateway is too old to refuse it; "+
			"keep that key as decryptOnly", stranded[0].GetKey())
	}
	return err
}

// OpenPeerHeader has the gateway behind socket open and remember another node's KEK.
func OpenPeerHeader(ctx context.Context, socket string, header []byte) error {
	var refusal error
	err := call(ctx, socket, func(c adminpb.AdminServiceClient) error {
		_, err := c.OpenPeerHeader(ctx, &adminpb.OpenPeerHeaderRequest{Header: header})
		if err != nil && status.Code(err) != codes.Unimplemented {
			refusal = errors.New(status.Convert(err).Message())
		}
		return err
	})
	return cmp.Or(refusal, err)
}

func call(ctx context.Context, socket string, run func(adminpb.AdminServiceClient) error) error {
	if err := kmsclient.Reach(ctx, socket); err != nil {
		return err
	}
	conn, err := kmsclient.Dial(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	switch s := status.Convert(run(adminpb.NewAdminServiceClient(conn))); s.Code() {
	case codes.OK:
		return nil
	case codes.Unimplemented:
		return fmt.Errorf(`the plugin on %s %w; "kms-gatewayctl check" works with any plugin`, socket, ErrNoGateway)
	case codes.FailedPrecondition:
		return fmt.Errorf("refused, and the old configuration goes on: %s", s.Message())
	default:
		return fmt.Errorf("%s did not answer (%s); read the gateway's log, "+
			"and check that this user is among its allowed uids", socket, s.Message())
	}
}
