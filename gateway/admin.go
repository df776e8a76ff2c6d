package gateway

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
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
	// The hash is read first and stored last, so that it is never newer than the rest.
	configHash, in := s.gateway.cfg.Load().Hash, s.active.Load()
	ctx, cancel := context.WithTimeout(ctx, startWait)
	defer cancel()
	in.ring.Await(ctx)
	r := in.ring.Report()
	reply := &adminpb.GetStatusResponse{
		Version: buildinfo.Version(), Listen: validText(s.listen), Format: string(in.cfg.Format),
		Phase: string(r.Phase), Locked: r.Phase == keyring.Locked, Error: errorText(r.Err), Pending: r.Pending,
		KeyId: r.KeyID, Slots: count(r.Slots), ConfiguredSlots: count(r.WantSlots),
		LeaseLeft: durationpb.New(r.LeaseLeft), CachedKeys: count(r.CachedKeys), KnownKeys: count(r.KnownKeys),
		ConfigHash: validText(configHash), Epoch: r.Epoch, Header: r.Header, Callers: s.callers.describe(),
	}
	reply.RemembersSince = timestamp(r.RemembersSince)
	for _, d := range r.Directories {
		reply.Directories = append(reply.Directories, &adminpb.Directory{
			Setting: d.Setting, Path: validText(d.Path), Problem: errorText(d.Problem), Damage: errorText(d.Damage),
		})
	}
	for _, u := range r.Unreadable {
		reply.Unreadable = append(reply.Unreadable, &adminpb.UnreadableKey{
			Key: u.Key, Kind: u.Kind.String(), Cause: u.Cause, Count: u.Count, LastTime: timestamp(u.Last),
		})
	}
	for _, b := range r.Backends {
		for _, location := range b.Locations {
			reply.Backends = append(reply.Backends, describeLocation(b, location))
		}
	}
	return reply, nil
}

func describeLocation(b keyring.BackendReport, l keyring.LocationReport) *adminpb.Backend {
	health := "not_probed"
	if b.Probed {
		health = backendResult(l.Err)
	}
	return &adminpb.Backend{
		Name: b.Name, Type: l.Info.Type, Key: validText(l.Info.Key), Location: validText(l.Info.Location),
		DecryptOnly: b.DecryptOnly, HasSlot: b.HasSlot, Health: health, Breaker: l.Breaker,
		Principal: validText(l.Info.Principal), CredentialExpiry: timestamp(l.Info.CredentialExpiry),
		LastError: errorText(l.LastFailure), LastErrorTime: timestamp(l.LastFailureAt),
	}
}

func (s *adminService) Reload(ctx context.Context, _ *adminpb.ReloadRequest) (*adminpb.ReloadResponse, error) {
	stranded, err := s.reload(ctx, false)
	return &adminpb.ReloadResponse{Stranded: stranded}, err
}

// TryReload is no field of Reload, since a gateway that did not know the field would really reload.
func (s *adminService) TryReload(ctx context.Context, _ *adminpb.TryReloadRequest) (*adminpb.TryReloadResponse, error) {
	stranded, err := s.reload(ctx, true)
	return &adminpb.TryReloadResponse{Stranded: stranded}, err
}

func (s *adminService) reload(ctx context.Context, dryRun bool) ([]*adminpb.StrandedKey, error) {
	reload := s.gateway.opts.OnReloadRequest
	if reload == nil {
		return nil, errNoConfigFile
	}
	stranded, err := reload(ctx, dryRun)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, errorText(err))
	}
	return describeStranded(stranded), nil
}

func (s *adminService) OpenPeerHeader(
	ctx context.Context, req *adminpb.OpenPeerHeaderRequest,
) (*adminpb.OpenPeerHeaderResponse, error) {
	if err := s.active.Load().ring.OpenPeerHeader(ctx, req.GetHeader()); err != nil {
		return nil, toStatus(ctx, err)
	}
	return &adminpb.OpenPeerHeaderResponse{}, nil
}

func describeStranded(keys []StrandedKey) []*adminpb.StrandedKey {
	var all []*adminpb.StrandedKey
	for _, k := range keys {
		all = append(all, &adminpb.StrandedKey{
			Listen: validText(k.Listen), Key: k.Key, Keks: count(k.KEKs), Cause: k.Cause, Unproven: k.Unproven,
		})
	}
	return all
}

func count(n int) uint32 { return uint32(n) } //nolint:gosec // Counts here are small, and never negative.

// validText makes s fit for a protobuf string.
func validText(s string) string { return strings.ToValidUTF8(s, "") }

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return validText(err.Error())
}

func timestamp(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}
