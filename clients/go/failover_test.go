package flotilla

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"flotilla.example/flotilla/internal/testcluster"
)

func TestErrorsTellNotAppliedFromUnknown(t *testing.T) {
	ctx, client, servers := serve(t, 1)
	must(client.Put(ctx, "n", []byte("0")))
	servers.Signal(0, syscall.SIGSTOP)
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	refused(t, errorOf(client.Add(cancelled, "n", 1)), context.Canceled)

	sent, cancel := context.WithCancel(ctx)
	outcome := make(chan error)
	go func() { outcome <- errorOf(client.Add(sent, "n", 1)) }()
	testcluster.Eventually(t, "the client to hang up", func() bool { return client.router.route.Load().main == nil })
	cancel()
	err := <-outcome
	equal(t, errors.Is(err, ErrOutcomeUnknown) && errors.Is(err, context.Canceled), true)

	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	refused(t, errorOf(client.Add(brief, "n", 1)), context.DeadlineExceeded)
}

func TestAScanResumesAtItsRevision(t *testing.T) {
	ctx, client, servers := serve(t, 1)
	var want, got []string
	for index := range 40 {
		want = append(want, fmt.Sprintf("key/%02d", index))
		must(client.Put(ctx, want[index], make([]byte, 256<<10)))
	}
	for kv, err := range client.Scan(ctx, Range{Span: Prefix("key/"), Limit: 39}) {
		equal(t, err, nil)
		if got = append(got, kv.Key); len(got) == 1 {
			must(client.Delete(ctx, Prefix("key/")))
			servers.Kill(0)
			servers.Restart(0)
		}
	}
	equal(t, got, want[:39])
}

func TestAWatchSaysWhenItIsStaleAndMissesNothing(t *testing.T) {
	ctx, client, servers := serve(t, 1)
	watch := must(client.Watch(ctx, WatchRequest{Span: Prefix("w/"), NotifyStale: true}))
	defer watch.Close()
	var got []string
	until := func(holds func(Changes) bool) {
		for done := false; !done; {
			changes := must(watch.Next(ctx))
			for _, event := range changes.Events {
				got = append(got, event.KV.Key)
			}
			done = holds(changes)
		}
	}
	// More than a stream's credit.
	want := []string{"w/0", "w/1", "w/2", "w/3"}
	for _, key := range want {
		must(client.Put(ctx, key, make([]byte, 400<<10)))
	}
	until(func(Changes) bool { return len(got) == len(want) })
	servers.Signal(0, syscall.SIGSTOP)
	until(func(changes Changes) bool { return changes.Stale })
	servers.Kill(0)
	servers.Restart(0)
	// Nothing has been written since, so the watch resumes above the present.
	until(func(changes Changes) bool { return !changes.Stale })
	servers.Signal(0, syscall.SIGSTOP)
	until(func(changes Changes) bool { return changes.Stale })
	servers.Signal(0, syscall.SIGCONT)
	until(func(changes Changes) bool { return !changes.Stale })
	revision := must(client.Put(ctx, "w/4", nil))
	until(func(changes Changes) bool { return !changes.Stale && changes.Revision == revision })
	equal(t, got, append(want, "w/4"))

	// The deletions are one revision, and more than one response.
	withValues := must(client.Watch(ctx, WatchRequest{Span: Prefix("w/"), Previous: true}))
	must(client.Delete(ctx, Prefix("w/")))
	deletions := must(withValues.Next(ctx)).Events
	equal(t, []any{len(deletions), deletions[0].IsDeletion(), len(deletions[3].Previous.Value)}, []any{5, true, 400 << 10})

	must(client.Compact(ctx, client.Revision(), false))
	late := must(client.Watch(ctx, WatchRequest{Span: Prefix("w/"), StartRevision: 2}))
	equal[error](t, errorOf(late.Next(ctx)), &CompactedError{client.Revision()})
}

func TestACacheListsAgainAfterACompaction(t *testing.T) {
	ctx, writer, servers := serve(t, 1)
	must(writer.Put(ctx, "flags/old", nil))
	reader := connect(t, Config{Endpoints: servers.Endpoints})
	cache := must(reader.Cache(ctx, Prefix("flags/")))
	shows := func(keys ...string) {
		for {
			changed := cache.Changed()
			if kvs, status := cache.List(); !status.Stale && slices.Equal(keysOf(kvs), keys) {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				t.Fatal(cache.List())
			}
		}
	}
	must(writer.Put(ctx, "flags/new", []byte("on")))
	shows("flags/new", "flags/old")

	// The cache is held up as it notes that it is stale, so it can't resume before the compaction.
	cache.mutex.Lock()
	servers.Kill(0)
	servers.Restart(0)
	must(writer.Delete(ctx, Key("flags/old")))
	must(writer.Compact(ctx, must(writer.Put(ctx, "flags/newer", nil)), false))
	cache.mutex.Unlock()
	shows("flags/new", "flags/newer")
	equal(t, cache.Get("flags/new").Value, []byte("on"))
	cache.Close()
	equal(t, cache.Status(), CacheStatus{writer.Revision(), true, ErrClosed})
}

func TestARestoreEndsAWatchAndACacheListsAgain(t *testing.T) {
	ctx, client, servers := serve(t, 1)
	backup := filepath.Join(t.TempDir(), "backup")
	must(client.Put(ctx, "flag", []byte("saved")))
	servers.Run("snapshot", "save", backup)
	must(client.Put(ctx, "flag", []byte("lost")))
	cache, watch := must(client.Cache(ctx, Key("flag"))), must(client.Watch(ctx, WatchRequest{Span: Key("flag")}))
	servers.Kill(0)
	equal(t, os.RemoveAll(filepath.Join(servers.Directory, "0")), nil)
	servers.Run(append([]string{"snapshot", "restore", backup}, servers.Founding[0]...)...)
	servers.Restart(0)
	refused(t, errorOf(watch.Next(ctx)), ErrRestored)
	testcluster.Eventually(t, "the cache", func() bool { return string(cache.Get("flag").Value) == "saved" && !cache.Status().Stale })
}

func TestReadsGoToFollowersAndWritesToThePrimary(t *testing.T) {
	ctx, _, servers := serve(t, 3)
	client := connect(t, Config{Endpoints: servers.Endpoints, ReadFromFollowers: true})
	readers := map[uint64]bool{}
	testcluster.Eventually(t, "reads by both followers", func() bool {
		written := must(client.Do(ctx, Add{Key: "n", Delta: 1}))
		read := must(client.Do(ctx, Range{Span: Key("n")}))
		equal(t, read.KVs[0].ModRevision, written.Header.Revision)
		watch := must(client.Watch(ctx, WatchRequest{Span: Key("n")}))
		watch.Close()
		if primary := client.router.route.Load().primary; written.Header.Member == primary && watch.Created().Member != primary {
			readers[read.Header.Member] = true
			delete(readers, primary)
		}
		return len(readers) == 2
	})
}
