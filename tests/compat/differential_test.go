package compat

import (
	"bytes"
	"flag"
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/health/grpc_health_v1"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of each random test")
	seedCount = flag.Uint64("seeds", 2, "how many seeds each random test runs")
)

func forEachSeed(t *testing.T, run func(t *testing.T, seed uint64)) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { run(t, seed) })
	}
}

func runRandomOperations(g *generator, steps int) {
	w := newWatches(g)
	for range steps {
		switch kind := g.IntN(200); {
		case kind < 8:
			w.createAny()
		case kind < 11:
			w.cancelAny()
		case kind < 13:
			// What a watch that is behind gets after a compaction depends on how far behind it is.
			w.settle()
			g.compact()
		case kind < 18:
			request := g.read()
			// Two listed differences: here etcd 3.7's stream doesn't add up to its own Range's answer.
			request.Limit = max(0, request.Limit)
			if request.SortOrder == pb.RangeRequest_NONE {
				request.SortTarget = pb.RangeRequest_KEY
			}
			g.call("KV.RangeStream", request)
		default:
			g.dataStep()
		}
	}
	w.settle()
	g.call("KV.Range", &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	g.reached("Put", "Range", "RangeStream", "DeleteRange", "Txn", "Compact", "LeaseRevoke", "LeaseKeepAlive", "an event",
		"etcdserver: duplicate key given in txn request", "etcdserver: requested lease not found",
		"etcdserver: mvcc: required revision has been compacted")
}

func TestRandomOperationsAnswerAsEtcdDoes(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64) {
		runRandomOperations(newGenerator(newPair(t, startFlotilla(t), overGRPC), seed), 4000)
	})
}

func TestRandomOperationsOnAFollowerAnswerAsEtcdDoes(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64) {
		g := newGenerator(newPair(t, aFollower(t, startFlotillaCluster(t, 3, steadyElections)), overGRPC), ^seed)
		g.linearizableOnly = true
		runRandomOperations(g, 1500)
	})
}

func nested(depth int) *pb.TxnRequest {
	request := &pb.TxnRequest{Success: []*pb.RequestOp{putOp(&pb.PutRequest{Key: []byte("deep")})}}
	for range depth - 1 {
		request = &pb.TxnRequest{Success: []*pb.RequestOp{txnOp(request)}}
	}
	return request
}

func TestLimitsAndInvalidRequestsAnswerAsEtcdDoes(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGRPC)
	key := []byte("key")
	for _, size := range []int{1<<20 + 500<<10, 1<<20 + 513<<10, 2 << 20} {
		p.call("KV.Put", &pb.PutRequest{Key: key, Value: bytes.Repeat([]byte("v"), size)})
	}
	for _, count := range []int{128, 129} {
		wide := &pb.TxnRequest{}
		for index := range count {
			wide.Success = append(wide.Success, putOp(&pb.PutRequest{Key: fmt.Append(nil, index)}))
		}
		p.call("KV.Txn", wide)
		p.call("KV.Txn", nested(count))
	}
	p.call("KV.Txn", nested(2000))
	p.call("KV.Txn", &pb.TxnRequest{})
	p.call("KV.Txn", &pb.TxnRequest{Failure: []*pb.RequestOp{{}}})
	p.call("KV.Range", &pb.RangeRequest{Key: key, SortOrder: 3})
	p.call("KV.Range", &pb.RangeRequest{Key: key, SortTarget: -1})
	p.call("KV.Range", &pb.RangeRequest{SortOrder: 3})
	p.reached("Put", "Txn", "etcdserver: request is too large", "etcdserver: too many operations in txn request",
		"etcdserver: invalid sort option", "etcdserver: key not found")
}

func TestLargeRepliesAnswerAsEtcdDoes(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGRPC)
	for index := range 30 {
		p.call("KV.Put", &pb.PutRequest{Key: fmt.Append(nil, "key", index), Value: bytes.Repeat([]byte{'a' + byte(index)}, 200<<10)})
	}
	key, end := []byte("key"), []byte("kez")
	p.call("KV.Range", &pb.RangeRequest{Key: key, RangeEnd: end})
	p.call("KV.RangeStream", &pb.RangeRequest{Key: key, RangeEnd: end})
	p.call("KV.RangeStream", &pb.RangeRequest{Key: key, RangeEnd: end, Limit: 17})
	w := newWatches(newGenerator(p, 0))
	w.create(&pb.WatchCreateRequest{Key: key, RangeEnd: end, PrevKv: true, StartRevision: 1})
	p.call("KV.DeleteRange", &pb.DeleteRangeRequest{Key: key, RangeEnd: end, PrevKv: true})
	w.settle()
	p.reached("Range", "RangeStream", "DeleteRange", "an event")
}

func TestMaintenanceAnswersAsEtcdDoes(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGRPC)
	put := &pb.PutRequest{Key: []byte("key")}
	for range 5 {
		p.call("KV.Put", put)
	}
	p.call("Maintenance.Status", &pb.StatusRequest{})
	p.call("Maintenance.Hash", &pb.HashRequest{})
	p.call("Maintenance.HashKV", &pb.HashKVRequest{})
	p.call("KV.Compact", &pb.CompactionRequest{Revision: 3, Physical: true})
	for _, revision := range []int64{0, 2, 4, 99} {
		p.call("Maintenance.HashKV", &pb.HashKVRequest{Revision: revision})
	}
	p.call("Maintenance.Defragment", &pb.DefragmentRequest{})
	p.call("Maintenance.MoveLeader", &pb.MoveLeaderRequest{TargetID: 7})

	for _, action := range []pb.AlarmRequest_AlarmAction{pb.AlarmRequest_ACTIVATE, pb.AlarmRequest_DEACTIVATE} {
		for _, alarm := range []pb.AlarmType{pb.AlarmType_NONE, pb.AlarmType_NOSPACE, pb.AlarmType_NOSPACE} {
			p.call("Maintenance.Alarm", &pb.AlarmRequest{Action: action, MemberID: 7, Alarm: alarm})
		}
		for alarm := range pb.AlarmType(3) {
			p.call("Maintenance.Alarm", &pb.AlarmRequest{Alarm: alarm})
		}
		p.call("KV.Put", put)
		p.call("KV.Txn", nested(1))
		p.call("Lease.LeaseGrant", &pb.LeaseGrantRequest{ID: 1, TTL: 3600})
		p.call("KV.DeleteRange", &pb.DeleteRangeRequest{Key: put.Key})
	}

	p.call("Cluster.MemberList", &pb.MemberListRequest{Linearizable: true})
	p.call("Cluster.MemberAdd", &pb.MemberAddRequest{PeerURLs: []string{"no URL"}})
	p.call("Cluster.MemberAdd", &pb.MemberAddRequest{})
	p.call("Cluster.MemberUpdate", &pb.MemberUpdateRequest{ID: 7, PeerURLs: []string{freeURL()}})
	p.call("Cluster.MemberPromote", &pb.MemberPromoteRequest{ID: 7})
	p.call("Cluster.MemberRemove", &pb.MemberRemoveRequest{ID: 7})
	p.call("grpc.health.v1.Health.Check", &grpc_health_v1.HealthCheckRequest{})
	p.call("grpc.health.v1.Health.Check", &grpc_health_v1.HealthCheckRequest{Service: "other"})
	p.reached("Status", "HashKV", "Defragment", "Alarm", "MemberList", "Check", "etcdserver: mvcc: database space exceeded")
}
