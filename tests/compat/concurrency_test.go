package compat

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/status"
)

func session(t *testing.T, client *clientv3.Client) *concurrency.Session {
	s := must(concurrency.NewSession(client, concurrency.WithTTL(600)))
	t.Cleanup(s.Orphan)
	return s
}

func awaitContenders(t *testing.T, client *clientv3.Client, name string, count int64) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s has %d contenders", name, count), func() bool {
		return must(client.Get(patiently(t), name+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())).Count == count
	})
}

func inBackground(work func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- work() }()
	return result
}

func TestMutexesAndTheLockServiceExcludeEachOtherOnEveryMember(t *testing.T) {
	t.Parallel()
	const rounds = 10
	ctx, servers := patiently(t), startFlotillaCluster(t, 3, steadyElections)
	must(servers[0].client(t).Put(ctx, "counter", "0"))
	var contenders sync.WaitGroup
	for _, member := range servers {
		client := member.client(t)
		increment := func() {
			count := must(strconv.Atoi(string(must(client.Get(ctx, "counter")).Kvs[0].Value)))
			must(client.Put(ctx, "counter", strconv.Itoa(count+1)))
		}
		locker := concurrency.NewLocker(session(t, client), "lock")
		contenders.Go(func() {
			for range rounds {
				locker.Lock()
				increment()
				locker.Unlock()
			}
		})
		service, lease := v3lockpb.NewLockClient(client.ActiveConnection()), int64(session(t, client).Lease())
		contenders.Go(func() {
			for range rounds {
				held := must(service.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock"), Lease: lease}))
				increment()
				must(service.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key}))
			}
		})
	}
	contenders.Wait()
	if total := string(must(servers[0].client(t).Get(ctx, "counter")).Kvs[0].Value); total != fmt.Sprint(6*rounds) {
		t.Fatalf("%d increments made %s", 6*rounds, total)
	}
}

func TestAnElectionPassesToTheNextCandidate(t *testing.T) {
	t.Parallel()
	ctx, client := patiently(t), startFlotilla(t).client(t)
	first, second := concurrency.NewElection(session(t, client), "vote"), concurrency.NewElection(session(t, client), "vote")
	check(t, first.Campaign(ctx, "first"))
	observed := concurrency.NewElection(session(t, client), "vote").Observe(ctx)
	served := must(v3electionpb.NewElectionClient(client.ActiveConnection()).Observe(ctx, &v3electionpb.LeaderRequest{Name: []byte("vote")}))
	expect := func(value string) {
		t.Helper()
		if byClient, byService := (<-observed).Kvs[0].Value, must(served.Recv()).Kv.Value; string(byClient) != value || string(byService) != value {
			t.Fatalf("the client observed %q and the service %q, not %q", byClient, byService, value)
		}
	}
	expect("first")
	elected := inBackground(func() error { return second.Campaign(ctx, "second") })
	awaitContenders(t, client, "vote", 2)
	check(t, first.Proclaim(ctx, "still first"))
	expect("still first")
	check(t, first.Resign(ctx))
	check(t, <-elected)
	expect("second")
	check(t, second.Resign(ctx))
	check(t, first.Campaign(ctx, "first again"))
	expect("first again")
}

func TestSTMTransfersKeepTheirSum(t *testing.T) {
	t.Parallel()
	const accounts = 6
	ctx, servers := patiently(t), startFlotillaCluster(t, 3, steadyElections)
	add := func(stm concurrency.STM, account, amount int) {
		key := fmt.Sprint("account/", account%accounts)
		balance, _ := strconv.Atoi(stm.Get(key)) // A missing account holds 0.
		stm.Put(key, strconv.Itoa(balance+amount))
	}
	var workers sync.WaitGroup
	for worker, isolation := range []concurrency.Isolation{concurrency.SerializableSnapshot, concurrency.Serializable, concurrency.RepeatableReads} {
		client := servers[worker].client(t)
		workers.Go(func() {
			for round := range 30 {
				must(concurrency.NewSTM(client, func(stm concurrency.STM) error {
					add(stm, round, -round)
					add(stm, round+worker+1, round)
					return nil
				}, concurrency.WithIsolation(isolation), concurrency.WithAbortContext(ctx)))
			}
		})
	}
	workers.Wait()
	sum, all := 0, must(servers[0].client(t).Get(ctx, "account/", clientv3.WithPrefix()))
	for _, account := range all.Kvs {
		sum += must(strconv.Atoi(string(account.Value)))
	}
	if sum != 0 || all.Header.Revision != 1+3*30 {
		t.Fatalf("90 transfers left the sum %d at revision %d", sum, all.Header.Revision)
	}
}

func TestAWaiterWhoseLeaseDiesGetsAnError(t *testing.T) {
	t.Parallel()
	ctx, client := patiently(t), startFlotillaCluster(t, 1)[0].client(t)
	holder := concurrency.NewMutex(session(t, client), "name")
	check(t, holder.Lock(ctx))
	lease := func() int64 { return int64(must(client.Grant(ctx, 600)).ID) }
	locking, campaigning := lease(), lease()
	locked := inBackground(func() error {
		_, err := v3lockpb.NewLockClient(client.ActiveConnection()).Lock(ctx, &v3lockpb.LockRequest{Name: []byte("name"), Lease: locking})
		return err
	})
	elected := inBackground(func() error {
		_, err := v3electionpb.NewElectionClient(client.ActiveConnection()).Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("name"), Lease: campaigning})
		return err
	})
	waiter := session(t, client)
	waited := inBackground(func() error { return concurrency.NewMutex(waiter, "name").Lock(ctx) })
	awaitContenders(t, client, "name", 4)
	for _, id := range []int64{locking, campaigning, int64(waiter.Lease())} {
		must(client.Revoke(ctx, clientv3.LeaseID(id)))
	}
	check(t, holder.Unlock(ctx))
	if err := <-locked; status.Convert(err).Message() != concurrency.ErrSessionExpired.Error() {
		t.Errorf("Lock gave %v", err)
	}
	if err := <-elected; status.Convert(err).Message() != concurrency.ErrElectionNotLeader.Error() {
		t.Errorf("Campaign gave %v", err)
	}
	if err := <-waited; !errors.Is(err, concurrency.ErrSessionExpired) {
		t.Errorf("the mutex gave %v", err)
	}
}

func TestALockPassesOnWhenItsLeaseExpiresAndACanceledWaiterLeaves(t *testing.T) {
	t.Parallel()
	ctx, client := patiently(t), startFlotillaCluster(t, 1)[0].client(t)
	service := v3lockpb.NewLockClient(client.ActiveConnection())
	lock := func(ctx context.Context, name string, ttl int64) error {
		_, err := service.Lock(ctx, &v3lockpb.LockRequest{Name: []byte(name), Lease: int64(must(client.Grant(ctx, ttl)).ID)})
		return err
	}
	check(t, lock(ctx, "expiring", 5))
	check(t, lock(ctx, "expiring", 600))
	awaitContenders(t, client, "expiring", 1)

	impatient, cancel := context.WithCancel(ctx)
	canceled := inBackground(func() error { return lock(impatient, "expiring", 600) })
	awaitContenders(t, client, "expiring", 2)
	cancel()
	if <-canceled == nil {
		t.Fatal("a held lock was granted")
	}
	awaitContenders(t, client, "expiring", 1)
}

func TestLockAndElectionAnswerAsEtcdDoes(t *testing.T) {
	t.Parallel()
	for _, via := range []transport{overGRPC, overGateway} {
		p := newPair(t, startFlotilla(t), via)
		name := []byte("name")
		for _, lease := range []int64{0x1f, -0x1f} {
			p.call("v3lockpb.Lock.Lock", &v3lockpb.LockRequest{Name: name, Lease: lease})
			p.call("Lease.LeaseGrant", &pb.LeaseGrantRequest{ID: lease, TTL: 3600})
			p.call("v3lockpb.Lock.Lock", &v3lockpb.LockRequest{Name: name, Lease: lease})
			held := p.call("v3lockpb.Lock.Lock", &v3lockpb.LockRequest{Name: name, Lease: lease}).(*v3lockpb.LockResponse)
			for _, key := range [][]byte{held.Key, held.Key, nil} {
				p.call("v3lockpb.Lock.Unlock", &v3lockpb.UnlockRequest{Key: key})
			}
		}
		campaign := &v3electionpb.CampaignRequest{Name: name, Lease: 0x1f, Value: []byte("one")}
		leader := p.call("v3electionpb.Election.Campaign", campaign).(*v3electionpb.CampaignResponse).Leader
		p.call("v3electionpb.Election.Campaign", campaign)
		for _, leader := range []*v3electionpb.LeaderKey{nil, leader, leader} {
			p.call("v3electionpb.Election.Proclaim", &v3electionpb.ProclaimRequest{Leader: leader, Value: []byte("two")})
			p.call("v3electionpb.Election.Leader", &v3electionpb.LeaderRequest{Name: name})
			p.call("v3electionpb.Election.Resign", &v3electionpb.ResignRequest{Leader: leader})
		}
		p.reached("Lock", "Unlock", "Campaign", "Proclaim", "Leader", "Resign")
	}
}
