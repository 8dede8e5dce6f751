package etcdadapter

import (
	"context"
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"flotilla.example/flotilla"
)

type leaseStub struct{ native *flotilla.Client }

func (s leaseStub) LeaseGrant(ctx context.Context, r *pb.LeaseGrantRequest, _ ...grpc.CallOption) (*pb.LeaseGrantResponse, error) {
	lease, err := s.native.Grant(ctx, flotilla.LeaseID(r.ID), r.TTL)
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	return &pb.LeaseGrantResponse{Header: headerOf(lease.Header), ID: int64(lease.ID), TTL: lease.TTLSeconds}, nil
}

func (s leaseStub) LeaseRevoke(ctx context.Context, r *pb.LeaseRevokeRequest, _ ...grpc.CallOption) (*pb.LeaseRevokeResponse, error) {
	header, err := s.native.Revoke(ctx, flotilla.LeaseID(r.ID))
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	return &pb.LeaseRevokeResponse{Header: headerOf(header)}, nil
}

func (s leaseStub) LeaseTimeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest, _ ...grpc.CallOption) (*pb.LeaseTimeToLiveResponse, error) {
	lease, err := s.native.TimeToLive(ctx, flotilla.LeaseID(r.ID), r.Keys)
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	return &pb.LeaseTimeToLiveResponse{
		Header: headerOf(lease.Header), ID: r.ID, TTL: lease.TTLSeconds, GrantedTTL: lease.GrantedTTLSeconds,
		Keys: each(lease.Keys, func(key string) []byte { return []byte(key) }),
	}, nil
}

func (s leaseStub) LeaseLeases(ctx context.Context, _ *pb.LeaseLeasesRequest, _ ...grpc.CallOption) (*pb.LeaseLeasesResponse, error) {
	ids, header, err := s.native.Leases(ctx)
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	leases := each(ids, func(id flotilla.LeaseID) *pb.LeaseStatus { return &pb.LeaseStatus{ID: int64(id)} })
	return &pb.LeaseLeasesResponse{Header: headerOf(header), Leases: leases}, nil
}

func (s leaseStub) LeaseKeepAlive(ctx context.Context, _ ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	return &keepAliveStream{stream: newStream[pb.LeaseKeepAliveResponse](ctx), native: s.native}, nil
}

type keepAliveStream struct {
	stream[pb.LeaseKeepAliveResponse]
	native *flotilla.Client
	// renewing has the ids that await an answer, for which clientv3 keeps asking.
	renewing sync.Map
}

func (s *keepAliveStream) Send(r *pb.LeaseKeepAliveRequest) error {
	if _, isRenewing := s.renewing.LoadOrStore(r.ID, nil); !isRenewing {
		go s.renew(r.ID)
	}
	return nil
}

func (s *keepAliveStream) renew(id int64) {
	defer s.renewing.Delete(id)
	lease, err := s.native.KeepAlive(s.ctx, flotilla.LeaseID(id))
	if err != nil && !errors.Is(err, flotilla.ErrLeaseNotFound) {
		s.fail(statusOf(s.ctx, err))
		return
	}
	s.respond(&pb.LeaseKeepAliveResponse{Header: headerOf(lease.Header), ID: id, TTL: lease.TTLSeconds})
}
