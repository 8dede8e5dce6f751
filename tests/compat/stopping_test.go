package compat

import (
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

func TestStoppingAMemberFailsNoWriteOfAClientThatHasOthers(t *testing.T) {
	t.Run("follower", func(t *testing.T) { stopUnderWriters(t, aFollower) })
	t.Run("primary", func(t *testing.T) { stopUnderWriters(t, thePrimary) })
}

func stopUnderWriters(t *testing.T, choose func(*testing.T, []*server) *server) {
	servers := startFlotillaCluster(t, 3, steadyElections)
	var urls []string
	stopped := choose(t, servers)
	for _, member := range servers {
		urls = append(urls, member.url)
	}

	var written atomic.Int64
	var isOver atomic.Bool
	var writers sync.WaitGroup
	for range 16 {
		client := must(clientv3.New(clientv3.Config{Endpoints: urls, Logger: zap.NewNop()}))
		t.Cleanup(func() { client.Close() })
		ctx := patiently(t)
		// A stream that never ends must not keep the member from stopping.
		client.Watch(ctx, "quiet")
		writers.Go(func() {
			for !isOver.Load() {
				if _, err := client.Put(ctx, "key", "value"); err != nil {
					t.Error(err)
				}
				written.Add(1)
			}
		})
	}
	progress := func() {
		goal := written.Load() + 100
		eventually(t, "writes are answered", func() bool { return written.Load() >= goal })
	}
	defer writers.Wait()
	defer isOver.Store(true)
	progress()
	check(t, stopped.process.Process.Signal(syscall.SIGTERM))
	check(t, stopped.process.Wait())
	progress()
}
