package flotilla

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"flotilla.example/flotilla/internal/testcluster"
)

func TestKeysAndTransactions(t *testing.T) {
	ctx, client, _ := serve(t, 1)
	revision := must(client.Put(ctx, "a/1", []byte("one")))
	one := KeyValue{"a/1", []byte("one"), revision, revision, 1, 0}
	equal(t, must(client.Get(ctx, "a/1")), &one)
	equal(t, must(client.GetLocal(ctx, "a/1")), &one)
	equal(t, must(client.Get(ctx, "absent")), nil)
	equal(t, must(client.Add(ctx, "a/2", -3)), -3)

	claim := Txn{
		If:   []Compare{Missing("a/3"), Key("a/1").ModRevision(Equal, revision)},
		Then: []Op{Range{Span: Key("a/1")}, Txn{Then: []Op{Put{Key: "a/3"}}}},
		Else: []Op{Add{Key: "a/2", Delta: 1}},
	}
	won := must(client.Do(ctx, claim))
	equal(t, []any{won.Succeeded, won.Steps[0].KVs, won.Steps[0].Header.Revision, won.Steps[1].Steps[0].Header.Revision},
		[]any{true, []KeyValue{one}, revision + 1, revision + 2})
	equal(t, must(client.Do(ctx, claim)).Steps[0].Sum, -2)

	page := must(client.Do(ctx, Range{Span: Prefix("a/"), Limit: 2, SortOrder: Descend, SortTarget: ByModRevision}))
	equal(t, []any{keysOf(page.KVs), page.Count, page.More}, []any{[]string{"a/2", "a/3"}, int64(3), true})
	equal(t, must(client.Do(ctx, Put{Key: "a/1", Previous: true})).KVs, []KeyValue{one})

	refused(t, errorOf(client.Add(ctx, "a/1", 1)), ErrNotAnInteger)
	refused(t, errorOf(client.Put(ctx, "", nil)), ErrEmptyKey)
	refused(t, errorOf(client.Put(ctx, "huge", make([]byte, 2<<20))), ErrRequestTooLarge)
	equal(t, must(client.Delete(ctx, Prefix("a/"))), 3)
	must(client.Compact(ctx, client.Revision(), false))
	refused(t, errorOf(client.Do(ctx, Range{Span: Key("a/1"), Revision: revision})), ErrCompacted)
	client.Close()
	refused(t, errorOf(client.Put(ctx, "late", nil)), ErrClosed)
}

func TestTakeAndTimeToLive(t *testing.T) {
	ctx, client, _ := serve(t, 1)
	must(client.PutWithTTL(ctx, "jobs/2", nil, time.Hour))
	must(client.Put(ctx, "jobs/1", []byte("first")))
	equal(t, must(client.Take(ctx, Prefix("jobs/"))).Value, []byte("first"))
	equal(t, must(client.TimeToLive(ctx, must(client.Take(ctx, Prefix("jobs/"))).Lease, false)).GrantedTTLSeconds, 3600)
	equal(t, must(client.Take(ctx, Prefix("jobs/"))), nil)

	refused(t, errorOf(client.PutWithTTL(ctx, "window", nil, -time.Second)), ErrTTLTooShort)
	equal(t, must(client.AddWithTTL(ctx, "window", 5, 100*time.Millisecond)), 5)
	testcluster.Eventually(t, "the key to go", func() bool { return must(client.Get(ctx, "window")) == nil })
}

func TestManyCallersEachGetTheirOwnAnswers(t *testing.T) {
	ctx, client, _ := serve(t, 1)
	// The callers go on until the client has a connection to each core that owns a shard.
	isSpread := func() bool {
		route := client.router.route.Load()
		return route.main.info.Load().coreCount < 2 || len(route.cores) > 1 && (route.cores[0] != nil || route.cores[1] != nil)
	}
	var callers sync.WaitGroup
	for caller := range 2 * coreCallsMin {
		callers.Add(1)
		go func() {
			defer callers.Done()
			for round, left := 0, 3; left > 0; round++ {
				key, value := fmt.Sprint("key", caller), bytes.Repeat([]byte{byte(round)}, 1+caller*caller/6)
				revision := must(client.Put(ctx, key, value))
				if kv := must(client.Get(ctx, key)); kv.Key != key || !bytes.Equal(kv.Value, value) || kv.ModRevision != revision {
					t.Errorf("%s at %d was read as %s at %d", key, revision, kv.Key, kv.ModRevision)
				}
				if isSpread() {
					left--
				}
			}
		}()
	}
	callers.Wait()
}

func TestALeaseRenewsItselfAndTellsWhenItIsLost(t *testing.T) {
	ctx, client, _ := serve(t, 1)
	const ttl = 6 * time.Second
	lease := must(client.Lease(ctx, ttl))
	must(client.Do(ctx, Put{Key: "held", Lease: lease.ID()}))
	unrenewed := must(client.Grant(ctx, 0, int64(ttl/time.Second)+1))
	testcluster.Eventually(t, "a later lease to expire", func() bool { return must(client.TimeToLive(ctx, unrenewed.ID, false)).TTLSeconds < 0 })
	equal(t, must(client.TimeToLive(ctx, lease.ID(), true)).Keys, []string{"held"})

	must(client.Revoke(ctx, lease.ID()))
	<-lease.Context().Done()
	refused(t, context.Cause(lease.Context()), ErrLeaseNotFound)
}

func TestALockFencesItsFormerHolder(t *testing.T) {
	ctx, client, _ := serve(t, 1)
	queued := func(count int) {
		testcluster.Eventually(t, "the queue", func() bool { return len(must(client.List(ctx, Prefix("printer/")))) == count })
	}
	first := must(client.Lock(ctx, "printer", time.Hour))
	impatient, giveUp := context.WithCancel(ctx)
	gaveUp, turn := make(chan error), make(chan *Lock)
	go func() { gaveUp <- errorOf(client.Lock(impatient, "printer", 10*time.Second)) }()
	queued(2)
	go func() { turn <- must(client.Lock(ctx, "printer", time.Hour)) }()
	queued(3)
	giveUp()
	equal(t, errors.Is(<-gaveUp, context.Canceled), true)
	queued(2)

	must(first.Do(ctx, Put{Key: "job"}))
	select {
	case <-turn:
		t.Fatal("two hold the lock")
	default:
	}
	equal(t, first.Unlock(ctx), nil)
	equal(t, (<-turn).Fence() > first.Fence(), true)
	refused(t, errorOf(first.Do(ctx, Put{Key: "job"})), ErrLeaseNotFound)
}

func TestTheClientLogsInWheneverItMust(t *testing.T) {
	ctx, stranger, servers := serve(t, 1, "--bcrypt-cost=4")
	config := Config{Endpoints: servers.Endpoints, User: "root", Password: "secret"}
	early := connect(t, config)
	servers.Run("user", "add", "root:secret")
	servers.Run("user", "grant-role", "root", "root")
	servers.Run("auth", "enable")
	must(early.Put(ctx, "key", nil))
	refused(t, errorOf(stranger.Get(ctx, "key")), errUserNameEmpty)

	expired := "expired"
	early.login.token.Store(&expired)
	must(early.Watch(ctx, WatchRequest{Span: Key("key")})).Close()
	config.Password = "wrong"
	refused(t, errorOf(Connect(ctx, config)), ErrAuthFailed)
}

func TestTLSChecksTheServer(t *testing.T) {
	t.Parallel()
	public, private, _ := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{DNSNames: []string{"flotilla.test"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour)}
	certificate := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	save := func(kind string, content []byte) string {
		path := filepath.Join(t.TempDir(), "pem")
		equal(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: content}), 0o600), nil)
		return path
	}
	servers := testcluster.Start(t, "https", 1,
		"--cert-file="+save("CERTIFICATE", certificate), "--key-file="+save("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private))))
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(certificate)))
	client := connect(t, Config{Endpoints: servers.Endpoints, TLS: &tls.Config{RootCAs: roots, ServerName: "flotilla.test"}})
	equal(t, must(client.Add(patiently(t), "n", 1)), 1)

	testcluster.Eventually(t, "the certificate to be refused", func() bool {
		client, err := Connect(context.Background(), Config{Endpoints: servers.Endpoints, Timeout: 200 * time.Millisecond})
		equal(t, client, nil)
		return errors.As(err, new(*tls.CertificateVerificationError))
	})
}

func TestAnEtcdIsNamed(t *testing.T) {
	t.Parallel()
	etcd := httptest.NewServer(http.HandlerFunc(func(page http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(page, `{"etcdserver":"3.7.5","etcdcluster":"3.7.0"}`)
	}))
	defer etcd.Close()
	testcluster.Eventually(t, "the error", func() bool {
		return errors.Is(errorOf(Connect(context.Background(), Config{Endpoints: []string{etcd.URL}, Timeout: time.Second})), ErrEtcd)
	})
}
