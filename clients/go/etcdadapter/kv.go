package etcdadapter

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"flotilla.example/flotilla"
)

// kvStub leaves to gRPC the methods that later versions of etcd's API add.
type kvStub struct {
	pb.KVClient
	native *flotilla.Client
}

func run[Response any](ctx context.Context, s kvStub, op flotilla.Op, respond func(flotilla.Result) *Response) (*Response, error) {
	result, err := s.native.Do(ctx, op)
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	return respond(result), nil
}

func (s kvStub) Range(ctx context.Context, r *pb.RangeRequest, _ ...grpc.CallOption) (*pb.RangeResponse, error) {
	return run(ctx, s, rangeOf(r), rangeResponse)
}

func (s kvStub) Put(ctx context.Context, r *pb.PutRequest, _ ...grpc.CallOption) (*pb.PutResponse, error) {
	return run(ctx, s, putOf(r), putResponse)
}

func (s kvStub) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest, _ ...grpc.CallOption) (*pb.DeleteRangeResponse, error) {
	return run(ctx, s, deleteOf(r), deleteResponse)
}

func (s kvStub) Txn(ctx context.Context, r *pb.TxnRequest, _ ...grpc.CallOption) (*pb.TxnResponse, error) {
	txn := txnOf(r)
	return run(ctx, s, txn, func(result flotilla.Result) *pb.TxnResponse { return txnResponse(txn, result) })
}

func (s kvStub) Compact(ctx context.Context, r *pb.CompactionRequest, _ ...grpc.CallOption) (*pb.CompactionResponse, error) {
	header, err := s.native.Compact(ctx, r.Revision, r.Physical)
	if err != nil {
		return nil, statusOf(ctx, err)
	}
	return &pb.CompactionResponse{Header: headerOf(header)}, nil
}

// The two protocols number sort orders, sort targets and operators alike.

func rangeOf(r *pb.RangeRequest) flotilla.Range {
	return flotilla.Range{
		Span: spanOf(r.Key, r.RangeEnd), Limit: r.Limit, Revision: r.Revision,
		Serializable: r.Serializable, KeysOnly: r.KeysOnly, CountOnly: r.CountOnly,
		SortOrder: flotilla.SortOrder(r.SortOrder), SortTarget: flotilla.SortTarget(r.SortTarget),
		MinModRevision: r.MinModRevision, MaxModRevision: r.MaxModRevision,
		MinCreateRevision: r.MinCreateRevision, MaxCreateRevision: r.MaxCreateRevision,
	}
}

func putOf(r *pb.PutRequest) flotilla.Put {
	return flotilla.Put{
		Key: string(r.Key), Value: r.Value, Lease: flotilla.LeaseID(r.Lease),
		Previous: r.PrevKv, KeepValue: r.IgnoreValue, KeepLease: r.IgnoreLease,
	}
}

func deleteOf(r *pb.DeleteRangeRequest) flotilla.Delete {
	return flotilla.Delete{Span: spanOf(r.Key, r.RangeEnd), Previous: r.PrevKv}
}

func txnOf(r *pb.TxnRequest) flotilla.Txn {
	return flotilla.Txn{If: each(r.Compare, compareOf), Then: each(r.Success, opOf), Else: each(r.Failure, opOf)}
}

func compareOf(c *pb.Compare) flotilla.Compare {
	span, operator := spanOf(c.Key, c.RangeEnd), flotilla.Operator(c.Result)
	switch c.Target {
	case pb.Compare_CREATE:
		return span.CreateRevision(operator, c.GetCreateRevision())
	case pb.Compare_MOD:
		return span.ModRevision(operator, c.GetModRevision())
	case pb.Compare_VALUE:
		return span.Value(operator, c.GetValue())
	case pb.Compare_LEASE:
		return span.Lease(operator, flotilla.LeaseID(c.GetLease()))
	}
	return span.Version(operator, c.GetVersion())
}

func opOf(op *pb.RequestOp) flotilla.Op {
	switch r := op.Request.(type) {
	case *pb.RequestOp_RequestRange:
		return rangeOf(r.RequestRange)
	case *pb.RequestOp_RequestPut:
		return putOf(r.RequestPut)
	case *pb.RequestOp_RequestDeleteRange:
		return deleteOf(r.RequestDeleteRange)
	}
	return txnOf(op.GetRequestTxn())
}

func rangeResponse(result flotilla.Result) *pb.RangeResponse {
	return &pb.RangeResponse{Header: headerOf(result.Header), Kvs: each(result.KVs, keyValueOf), More: result.More, Count: result.Count}
}

func putResponse(result flotilla.Result) *pb.PutResponse {
	response := &pb.PutResponse{Header: headerOf(result.Header)}
	if len(result.KVs) > 0 {
		response.PrevKv = keyValueOf(result.KVs[0])
	}
	return response
}

func deleteResponse(result flotilla.Result) *pb.DeleteRangeResponse {
	return &pb.DeleteRangeResponse{Header: headerOf(result.Header), Deleted: result.Count, PrevKvs: each(result.KVs, keyValueOf)}
}

func txnResponse(txn flotilla.Txn, result flotilla.Result) *pb.TxnResponse {
	response, ops := &pb.TxnResponse{Header: headerOf(result.Header), Succeeded: result.Succeeded}, txn.Else
	if result.Succeeded {
		ops = txn.Then
	}
	for index := range min(len(ops), len(result.Steps)) {
		step, answer := result.Steps[index], &pb.ResponseOp{}
		switch op := ops[index].(type) {
		case flotilla.Range:
			answer.Response = &pb.ResponseOp_ResponseRange{ResponseRange: rangeResponse(step)}
		case flotilla.Put:
			answer.Response = &pb.ResponseOp_ResponsePut{ResponsePut: putResponse(step)}
		case flotilla.Delete:
			answer.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleteResponse(step)}
		case flotilla.Txn:
			answer.Response = &pb.ResponseOp_ResponseTxn{ResponseTxn: txnResponse(op, step)}
		}
		response.Responses = append(response.Responses, answer)
	}
	return response
}
