package compat

import (
	"bytes"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// A generator draws requests from few keys, values and leases, so that they meet each other. Some are invalid.
type generator struct {
	*rand.Rand
	*pair
	// A follower's serializable read may rightly be stale.
	linearizableOnly bool
	// Whether etcd permits a span that holds no key depends on the shape of its tree of permissions.
	noEmptySpans bool
}

func newGenerator(p *pair, seed uint64) *generator {
	return &generator{Rand: rand.New(rand.NewPCG(seed, 0)), pair: p}
}

func oneOf[T any](g *generator, choices ...T) T {
	return choices[g.IntN(len(choices))]
}

func (g *generator) oneIn(count int) bool {
	return g.IntN(count) == 0
}

func sometimes[T any](g *generator, oneIn int, value T) (orZero T) {
	if g.oneIn(oneIn) {
		return value
	}
	return orZero
}

func (g *generator) key() []byte {
	if g.oneIn(150) {
		return nil
	}
	return []byte(oneOf(g, "a", "b", "c", "d", "\xff") + oneOf(g, "", "\x00", "/1", "/2", "\xff"))
}

func (g *generator) span() (key, end []byte) {
	switch g.IntN(10) {
	case 0:
		return []byte{0}, []byte{0}
	case 1:
		return g.key(), []byte{0}
	case 2, 3:
		if key, end = g.key(), g.key(); !g.noEmptySpans || (len(key) > 0 && bytes.Compare(key, end) < 0) {
			return key, end
		}
	case 4:
		first := oneOf[byte](g, 'a', 'b', 'c')
		return []byte{first}, []byte{first + 1}
	}
	return g.key(), nil
}

func (g *generator) value() []byte {
	return []byte(oneOf(g, "", "0", "1", "10", "x", "\x00\xfe\xff"))
}

func (g *generator) lease() int64 {
	return oneOf[int64](g, 1, 2, 3, 1<<62, -5)
}

func (g *generator) someRevision() int64 {
	return oneOf(g, g.revision, g.revision+1, g.revision-g.Int64N(30), g.revision-g.Int64N(5), g.compacted, g.compacted-1)
}

func (g *generator) put() *pb.PutRequest {
	request := &pb.PutRequest{Key: g.key(), PrevKv: g.oneIn(3), IgnoreValue: g.oneIn(20), IgnoreLease: g.oneIn(20)}
	if !request.IgnoreValue || g.oneIn(5) {
		request.Value = g.value()
	}
	request.Lease = sometimes(g, 5, g.lease())
	return request
}

func (g *generator) read() *pb.RangeRequest {
	key, end := g.span()
	request := &pb.RangeRequest{
		Key: key, RangeEnd: end,
		Limit:             sometimes(g, 3, g.Int64N(6)-1),
		Revision:          sometimes(g, 5, g.someRevision()),
		SortOrder:         sometimes(g, 3, pb.RangeRequest_SortOrder(g.IntN(3))),
		SortTarget:        sometimes(g, 3, pb.RangeRequest_SortTarget(g.IntN(5))),
		Serializable:      g.oneIn(4) && !g.linearizableOnly,
		KeysOnly:          g.oneIn(6),
		CountOnly:         g.oneIn(10),
		MinModRevision:    sometimes(g, 12, g.someRevision()),
		MaxModRevision:    sometimes(g, 12, g.someRevision()),
		MinCreateRevision: sometimes(g, 12, g.someRevision()),
		MaxCreateRevision: sometimes(g, 12, g.someRevision()),
	}
	return request
}

func (g *generator) deletion() *pb.DeleteRangeRequest {
	key, end := g.span()
	if g.oneIn(2) {
		end = nil
	}
	return &pb.DeleteRangeRequest{Key: key, RangeEnd: end, PrevKv: g.oneIn(2)}
}

func (g *generator) compare() *pb.Compare {
	key, end := g.span()
	compare := &pb.Compare{
		Key: key, RangeEnd: end,
		Result: pb.Compare_CompareResult(g.IntN(4)), Target: pb.Compare_CompareTarget(g.IntN(5)),
	}
	operand := compare.Target
	if g.oneIn(20) {
		operand = pb.Compare_CompareTarget(g.IntN(6))
	}
	switch operand {
	case pb.Compare_VERSION:
		compare.TargetUnion = &pb.Compare_Version{Version: g.Int64N(4)}
	case pb.Compare_CREATE:
		compare.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: sometimes(g, 2, g.someRevision())}
	case pb.Compare_MOD:
		compare.TargetUnion = &pb.Compare_ModRevision{ModRevision: sometimes(g, 2, g.someRevision())}
	case pb.Compare_VALUE:
		compare.TargetUnion = &pb.Compare_Value{Value: g.value()}
	case pb.Compare_LEASE:
		compare.TargetUnion = &pb.Compare_Lease{Lease: sometimes(g, 2, g.lease())}
	}
	return compare
}

func (g *generator) txn(depth int) *pb.TxnRequest {
	request := &pb.TxnRequest{Success: g.branch(depth), Failure: g.branch(depth)}
	for range g.IntN(3) {
		request.Compare = append(request.Compare, g.compare())
	}
	return request
}

func (g *generator) branch(depth int) []*pb.RequestOp {
	ops := make([]*pb.RequestOp, g.IntN(5-depth))
	for index := range ops {
		switch kind := g.IntN(10); {
		case kind < 4:
			ops[index] = putOp(g.put())
		case kind < 7:
			ops[index] = &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: g.read()}}
		case kind < 8 || depth == 3:
			ops[index] = &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: g.deletion()}}
		default:
			ops[index] = txnOp(g.txn(depth + 1))
		}
	}
	return ops
}

// stopsEtcd is true of the transactions that may keep the value or lease of a key that they have deleted. etcd 3.7
// exits on those.
func stopsEtcd(request *pb.TxnRequest) bool {
	deletes, keeps := false, false
	var visit func(*pb.TxnRequest)
	visit = func(txn *pb.TxnRequest) {
		for _, op := range slices.Concat(txn.GetSuccess(), txn.GetFailure()) {
			deletes = deletes || op.GetRequestDeleteRange() != nil
			keeps = keeps || op.GetRequestPut().GetIgnoreValue() || op.GetRequestPut().GetIgnoreLease()
			visit(op.GetRequestTxn())
		}
	}
	visit(request)
	return deletes && keeps
}

func putOp(request *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: request}}
}

func txnOp(request *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: request}}
}

// dataStep makes one call on keys or leases.
func (g *generator) dataStep() {
	switch kind := g.IntN(100); {
	case kind < 30:
		g.call("KV.Put", g.put())
	case kind < 52:
		g.call("KV.Range", g.read())
	case kind < 57:
		g.call("KV.DeleteRange", g.deletion())
	case kind < 87:
		request := g.txn(0)
		for stopsEtcd(request) {
			request = g.txn(0)
		}
		g.call("KV.Txn", request)
	case kind < 92:
		// Long enough that no lease expires during a run.
		g.call("Lease.LeaseGrant", &pb.LeaseGrantRequest{ID: g.lease(), TTL: oneOf[int64](g, 3600, 9e9, 9e9+1)})
	case kind < 94:
		g.call("Lease.LeaseRevoke", &pb.LeaseRevokeRequest{ID: g.lease()})
	case kind < 96:
		g.call("Lease.LeaseKeepAlive", &pb.LeaseKeepAliveRequest{ID: g.lease()})
	case kind < 99:
		g.call("Lease.LeaseTimeToLive", &pb.LeaseTimeToLiveRequest{ID: g.lease(), Keys: !g.oneIn(3)})
	default:
		g.call("Lease.LeaseLeases", &pb.LeaseLeasesRequest{})
	}
}

func (g *generator) compact() {
	revision := max(1, g.someRevision())
	if g.call("KV.Compact", &pb.CompactionRequest{Revision: revision, Physical: true}) != nil {
		g.compacted = revision
	}
}
