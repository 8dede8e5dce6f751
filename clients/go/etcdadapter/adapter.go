// Package etcdadapter runs etcd's Go client on Flotilla's native protocol. A program changes one line:
//
//	client, err := etcdadapter.New(config) // was clientv3.New(config)
//
// It takes the place of the gRPC stubs under clientv3's KV, Watcher and Lease, so their options and errors are etcd's
// own, in clientv3 3.6 and 3.7. Cluster, Maintenance and Auth stay on gRPC.
package etcdadapter

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"flotilla.example/flotilla"
)

const (
	defaultDialTimeout = 5 * time.Second
	// firstKeepAliveTimeout is how long clientv3 waits for a lease's first renewal.
	firstKeepAliveTimeout = 5 * time.Second
)

// New returns once a member has answered, or fails after the DialTimeout, which is 5 s unless set.
func New(config clientv3.Config) (*clientv3.Client, error) {
	ctx, cancel := context.WithTimeout(cmp.Or(config.Context, context.Background()), cmp.Or(config.DialTimeout, defaultDialTimeout))
	defer cancel()
	// As in clientv3, only a call's context limits it.
	native, err := flotilla.Connect(ctx, flotilla.Config{
		Endpoints: config.Endpoints, TLS: config.TLS, User: config.Username, Password: config.Password, Timeout: -1,
	})
	if err != nil {
		return nil, err
	}
	client, err := clientv3.New(config)
	if err != nil {
		native.Close()
		return nil, err
	}
	context.AfterFunc(client.Ctx(), native.Close)
	if err := errors.Join(client.Watcher.Close(), client.Lease.Close()); err != nil {
		return nil, errors.Join(err, client.Close())
	}
	client.KV = clientv3.NewKVFromKVClient(kvStub{clientv3.RetryKVClient(client), native}, client)
	client.Watcher = clientv3.NewWatchFromWatchClient(watchStub{native}, client)
	client.Lease = clientv3.NewLeaseFromLeaseClient(leaseStub{native}, client, max(config.DialTimeout+time.Second, firstKeepAliveTimeout))
	return client, nil
}

// statusOf gives the gRPC status that clientv3 expects. It knows etcd's errors by their messages.
func statusOf(ctx context.Context, err error) error {
	var refusal *flotilla.ServerError
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(err, flotilla.ErrOutcomeUnknown):
		return rpctypes.ErrGRPCTimeout
	case errors.Is(err, flotilla.ErrClosed):
		return status.Error(codes.Canceled, err.Error())
	case errors.As(err, &refusal):
		return status.Error(codes.FailedPrecondition, refusal.Message)
	}
	return status.Error(codes.Unavailable, err.Error())
}

func headerOf(header flotilla.Header) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: header.Cluster, MemberId: header.Member, Revision: header.Revision, RaftTerm: header.Term}
}

func keyValueOf(kv flotilla.KeyValue) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: []byte(kv.Key), Value: kv.Value, Lease: int64(kv.Lease),
		CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version,
	}
}

func spanOf(key, end []byte) flotilla.Span { return flotilla.Span{Key: string(key), End: string(end)} }

func each[From, To any](items []From, convert func(From) To) []To {
	if len(items) == 0 {
		return nil
	}
	converted := make([]To, len(items))
	for index, item := range items {
		converted[index] = convert(item)
	}
	return converted
}
