package etcdadapter

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"

	"flotilla.example/flotilla/internal/testcluster"
)

func must[T any](value T, err error) T { return testcluster.Must(value, err) }

func expect(t *testing.T, holds bool, otherwise ...any) {
	t.Helper()
	if !holds {
		t.Fatal(otherwise...)
	}
}

// serve gives a client on which a call that went by gRPC would fail.
func serve(t *testing.T) (context.Context, *clientv3.Client, *testcluster.Cluster) {
	t.Parallel()
	servers := testcluster.Start(t, "http", 1)
	errGRPC := errors.New("the call went by gRPC")
	client := must(New(clientv3.Config{Endpoints: servers.Endpoints, DialTimeout: testcluster.Patience, DialOptions: []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			return errGRPC
		}),
		grpc.WithChainStreamInterceptor(func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, grpc.Streamer, ...grpc.CallOption) (grpc.ClientStream, error) {
			return nil, errGRPC
		}),
	}}))
	ctx, cancel := context.WithTimeout(t.Context(), testcluster.Patience)
	t.Cleanup(func() {
		cancel()
		_ = client.Close()
	})
	return ctx, client, servers
}

func TestReadsAnswerAsOverGRPC(t *testing.T) {
	ctx, client, servers := serve(t)
	plain := must(clientv3.New(clientv3.Config{Endpoints: servers.Endpoints}))
	defer plain.Close()
	lease := must(client.Grant(ctx, 1000)).ID
	for index, key := range []string{"b", "c", "a", "b"} {
		must(client.Put(ctx, key, strings.Repeat("x", index), clientv3.WithLease(lease)))
	}
	all := clientv3.WithFromKey()
	for _, op := range []clientv3.Op{
		clientv3.OpGet("a"), clientv3.OpGet("absent"), clientv3.OpGet(""), clientv3.OpGet("b", clientv3.WithRev(2)),
		clientv3.OpGet("a", clientv3.WithRev(99)), clientv3.OpGet("a", all, clientv3.WithCountOnly()),
		clientv3.OpGet("a", all, clientv3.WithKeysOnly(), clientv3.WithLimit(2), clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend)),
		clientv3.OpGet("a", all, clientv3.WithMinModRev(4), clientv3.WithMaxCreateRev(3)),
		clientv3.OpGet("a", all, clientv3.WithMaxModRev(3), clientv3.WithMinCreateRev(3)),
	} {
		ours, ourError := client.Do(ctx, op)
		theirs, theirError := plain.Do(ctx, op)
		expect(t, fmt.Sprint(ours.Get()) == fmt.Sprint(theirs.Get()) && ourError == theirError, ours.Get(), theirs.Get(), ourError, theirError)
	}
	for _, operator := range []string{"=", "!=", "<", ">"} {
		for _, compare := range []clientv3.Cmp{
			clientv3.Compare(clientv3.Version("b"), operator, 2), clientv3.Compare(clientv3.CreateRevision("b"), operator, 3),
			clientv3.Compare(clientv3.ModRevision("b"), operator, 3), clientv3.Compare(clientv3.Value("c"), operator, "x"),
			clientv3.Compare(clientv3.LeaseValue("a").WithRange("z"), operator, lease),
		} {
			expect(t, must(client.Txn(ctx).If(compare).Commit()).Succeeded == must(plain.Txn(ctx).If(compare).Commit()).Succeeded, compare)
		}
	}
	expect(t, len(must(client.TimeToLive(ctx, lease, clientv3.WithAttachedKeys())).Keys) == 3 && must(client.Leases(ctx)).Leases[0].ID == lease)
	must(client.Revoke(ctx, lease))
	_, err := client.KeepAliveOnce(ctx, lease)
	expect(t, err == rpctypes.ErrLeaseNotFound, err)
}

func TestWatchesResumeAndEndAsEtcdsDo(t *testing.T) {
	ctx, client, servers := serve(t)
	patient := client.Watch(ctx, "key", clientv3.WithPrevKV())
	strict := client.Watch(clientv3.WithRequireLeader(ctx), "other")
	must(client.Put(ctx, "key", "old"))
	expect(t, (<-patient).Events[0].IsCreate())
	servers.Kill(0)
	last := <-strict
	expect(t, last.Err() == rpctypes.ErrNoLeader, last.Err())
	servers.Restart(0)
	revision := must(client.Delete(ctx, "key")).Header.Revision
	deletion := (<-patient).Events[0]
	expect(t, deletion.Type == clientv3.EventTypeDelete && string(deletion.PrevKv.Value) == "old", deletion)
	expect(t, client.RequestProgress(ctx) == nil)
	notice := <-patient
	expect(t, notice.IsProgressNotify() && notice.Header.Revision == revision, notice)

	must(client.Compact(ctx, revision))
	last = <-client.Watch(ctx, "key", clientv3.WithRev(1))
	expect(t, last.Err() == rpctypes.ErrCompacted && last.CompactRevision == revision, last)
}

func TestMutexesAndSoftwareTransactionsLoseNoUpdate(t *testing.T) {
	ctx, client, _ := serve(t)
	const workerCount, roundCount = 4, 5
	next := func(text string) string { return strconv.Itoa(must(strconv.Atoi("0"+text)) + 1) }
	must(client.Put(ctx, "locked", ""))
	var workers sync.WaitGroup
	for range workerCount {
		workers.Add(1)
		go func() {
			defer workers.Done()
			session := must(concurrency.NewSession(client))
			defer session.Close()
			mutex := concurrency.NewMutex(session, "mutex")
			for range roundCount {
				must(0, mutex.Lock(ctx))
				must(client.Put(ctx, "locked", next(string(must(client.Get(ctx, "locked")).Kvs[0].Value))))
				must(0, mutex.Unlock(ctx))
				must(concurrency.NewSTM(client, func(stm concurrency.STM) error {
					stm.Put("swapped", next(stm.Get("swapped")))
					return nil
				}))
			}
		}()
	}
	workers.Wait()
	for _, key := range []string{"locked", "swapped"} {
		kv := must(client.Get(ctx, key)).Kvs[0]
		expect(t, string(kv.Value) == strconv.Itoa(workerCount*roundCount), kv)
	}
}

func TestAnElectionPassesOnWhenASessionEnds(t *testing.T) {
	ctx, client, _ := serve(t)
	first, second := must(concurrency.NewSession(client, concurrency.WithTTL(9))), must(concurrency.NewSession(client))
	must(0, concurrency.NewElection(first, "election").Campaign(ctx, "first"))
	election := concurrency.NewElection(second, "election")
	leaders, won := election.Observe(ctx), make(chan error)
	expect(t, string((<-leaders).Kvs[0].Value) == "first")
	go func() { won <- election.Campaign(ctx, "second") }()
	must(client.Revoke(ctx, first.Lease()))
	expect(t, <-won == nil && string((<-leaders).Kvs[0].Value) == "second")
	<-first.Done()
}
