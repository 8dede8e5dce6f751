package main

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// dialGRPC gives etcd's official client, which stays on one node and soon finds it again after a restart.
func dialGRPC(address string) (*clientv3.Client, error) {
	redial := backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1, MaxDelay: 50 * time.Millisecond}
	return clientv3.New(clientv3.Config{
		Endpoints:   []string{address},
		Logger:      zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: time.Minute})},
	})
}

type grpcProtocol struct{ cluster *cluster }

func (grpcProtocol) name() string { return "gRPC" }

func (p grpcProtocol) send(ctx context.Context, node int, r request) (response, outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	answer, err := callGRPC(ctx, p.cluster.nodes[node].client, r)
	code := status.Code(err)
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = known.Code()
	}
	switch {
	case err == nil:
		return answer, answered, nil
	case errors.Is(err, rpctypes.ErrNoLeader), errors.Is(err, rpctypes.ErrTooManyRequests):
		return answer, refused, nil
	case ctx.Err() != nil, code == codes.Unavailable, code == codes.DeadlineExceeded:
		return answer, inDoubt, nil
	}
	return answer, inDoubt, err
}

func callGRPC(ctx context.Context, client *clientv3.Client, r request) (response, error) {
	ops := func(steps []step) (ops []clientv3.Op) {
		for _, step := range steps {
			key, end := step.span()
			switch step.verb {
			case read:
				ops = append(ops, clientv3.OpGet(key, clientv3.WithRange(end)))
			case put:
				ops = append(ops, clientv3.OpPut(key, valueOf(r.id)))
			case remove:
				ops = append(ops, clientv3.OpDelete(key, clientv3.WithRange(end)))
			}
		}
		return ops
	}
	var compares []clientv3.Cmp
	for _, guard := range r.guards {
		compares = append(compares, clientv3.Compare(clientv3.ModRevision(keyName(guard.key)), "=", guard.mod))
	}
	op := clientv3.OpTxn(compares, ops(r.then), ops(r.otherwise))
	if r.isLone() {
		op = ops(r.then)[0]
	}
	reply, err := client.Do(ctx, op)
	switch {
	case err != nil:
		return response{}, err
	case op.IsPut():
		return response{reply.Put().Header.Revision, true, nil}, nil
	case op.IsGet():
		return response{reply.Get().Header.Revision, true, pairsOf(reply.Get().Kvs)}, nil
	}
	answer := response{reply.Txn().Header.Revision, reply.Txn().Succeeded, nil}
	for _, step := range reply.Txn().Responses {
		answer.reads = append(answer.reads, pairsOf(step.GetResponseRange().GetKvs())...)
	}
	return answer, nil
}

func pairOf(kv *mvccpb.KeyValue) pair {
	return parsePair(kv.Key, kv.Value, kv.CreateRevision, kv.ModRevision, kv.Version)
}

func pairsOf(kvs []*mvccpb.KeyValue) (pairs []pair) {
	for _, kv := range kvs {
		pairs = append(pairs, pairOf(kv))
	}
	return pairs
}
