package gateway

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// adminService is the operator's view of one endpoint.
type adminService struct {
	adminpb.UnimplementedAdminServiceServer
	*endpoint
}

// startWait is how long GetStatus gives a keyring that is starting, before it says so.
const startWait = 2 * time.Second

var errNoConfigFile = status.Error(codes.FailedPrecondition, "this gateway has no configuration to read again")

func (s *adminService) GetStatus(ctx context.Context, _ *adminpb.GetStatusRequest) (*adminpb.GetStatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, startWait)
	defer cancel()
	s.ring.Await(ctx)
	reply := s.report()
	reply.Callers = s.callers.describe()
	return reply, nil
}

func (s *adminService) Reload(ctx context.Context, _ *adminpb.ReloadRequest) (*adminpb.ReloadResponse, error) {
	return &adminpb.ReloadResponse{}, s.reload(ctx, false)
}

// TryReload is no field of Reload, since a gateway that did not know the field would really reload.
func (s *adminService) TryReload(ctx context.Context, _ *adminpb.TryReloadRequest) (*adminpb.TryReloadResponse, error) {
	return &adminpb.TryReloadResponse{}, s.reload(ctx, true)
}

func (s *adminService) reload(ctx context.Context, dryRun bool) error {
	reload := s.gateway.opts.OnReloadRequest
	if reload == nil {
		return errNoConfigFile
	}
	if err := reload(ctx, dryRun); err != nil {
		return status.Error(codes.FailedPrecondition, errorText(err))
	}
	return nil
}

func (s *adminService) OpenPeerHeader(
	ctx context.Context, req *adminpb.OpenPeerHeaderRequest,
) (*adminpb.OpenPeerHeaderResponse, error) {
	if err := s.ring.OpenPeerHeader(ctx, req.GetHeader()); err != nil {
		return nil, toStatus(ctx, err)
	}
	return &adminpb.OpenPeerHeaderResponse{}, nil
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return text.Printable(err.Error())
}
