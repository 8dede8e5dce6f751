package flotilla

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// relistInterval is the least time between two lists by one cache.
const relistInterval = 250 * time.Millisecond

// A Cache is a copy of a span in memory, kept current by a watch. It always shows the span as it was at one revision.
// It lists again after a compaction or a restore. Callers must not change the values that it gives.
type Cache struct {
	client  *Client
	span    Span
	stop    context.CancelCauseFunc
	stopped chan struct{}

	mutex   sync.RWMutex
	kvs     map[string]KeyValue
	status  CacheStatus
	changed chan struct{}
}

// A CacheStatus says how current a cache is.
type CacheStatus struct {
	// Revision is the one at which the span was as the cache shows it.
	Revision int64
	// Stale says that the cache has lost touch with the cluster, or has yet to catch up.
	Stale bool
	// Err is why a stale cache must list again, or why it could not.
	Err error
}

// Cache returns once the span has been listed. The context bounds only that; Close ends the cache.
func (c *Client) Cache(ctx context.Context, span Span) (*Cache, error) {
	cache := &Cache{client: c, span: span, stopped: make(chan struct{}), changed: make(chan struct{})}
	watch, err := cache.list(ctx)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancelCause(c.life)
	cache.stop = stop
	go cache.run(life, watch)
	return cache, nil
}

// Get returns nil if the key is missing.
func (c *Cache) Get(key string) *KeyValue {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	if kv, ok := c.kvs[key]; ok {
		return &kv
	}
	return nil
}

// List returns every key in order, and the status that they go with.
func (c *Cache) List() ([]KeyValue, CacheStatus) {
	c.mutex.RLock()
	kvs, status := slices.Collect(maps.Values(c.kvs)), c.status
	c.mutex.RUnlock()
	slices.SortFunc(kvs, func(a, b KeyValue) int { return strings.Compare(a.Key, b.Key) })
	return kvs, status
}

// Status says how current the cache is.
func (c *Cache) Status() CacheStatus {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	return c.status
}

// Changed is closed at the next change to the keys or the status. Get it before reading those.
func (c *Cache) Changed() <-chan struct{} {
	c.mutex.RLock()
	defer c.mutex.RUnlock()
	return c.changed
}

// Close leaves the cache stale for good.
func (c *Cache) Close() {
	c.stop(ErrClosed)
	<-c.stopped
}

func (c *Cache) update(change func()) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	change()
	close(c.changed)
	c.changed = make(chan struct{})
}

// detached keeps a value from holding its whole frame in memory.
func detached(kv KeyValue) KeyValue {
	kv.Value = bytes.Clone(kv.Value)
	return kv
}

func (c *Cache) list(ctx context.Context) (*Watch, error) {
	kvs := map[string]KeyValue{}
	s := scan{rest: Range{Span: c.span}, take: func(kv KeyValue) bool {
		kvs[kv.Key] = detached(kv)
		return true
	}}
	if err := s.run(ctx, c.client); err != nil {
		return nil, err
	}
	watch, err := c.client.watch(ctx, WatchRequest{Span: c.span, StartRevision: s.rest.Revision + 1, NotifyStale: true}, s.cluster)
	if err == nil {
		c.update(func() { c.kvs, c.status = kvs, CacheStatus{Revision: s.rest.Revision} })
	}
	return watch, err
}

func (c *Cache) run(life context.Context, watch *Watch) {
	defer close(c.stopped)
	fail := func(err error) { c.update(func() { c.status.Stale, c.status.Err = true, err }) }
	pace := time.NewTicker(relistInterval)
	defer pace.Stop()
	for err := c.follow(life, watch); ; {
		fail(err)
		select {
		case <-pace.C:
		case <-life.Done():
			fail(context.Cause(life))
			return
		}
		if watch, err = c.list(life); err == nil {
			err = c.follow(life, watch)
		}
	}
}

func (c *Cache) follow(life context.Context, watch *Watch) error {
	defer watch.Close()
	for {
		changes, err := watch.Next(life)
		if err != nil {
			return err
		}
		c.update(func() {
			for _, event := range changes.Events {
				if event.IsDeletion() {
					delete(c.kvs, event.KV.Key)
				} else {
					c.kvs[event.KV.Key] = detached(event.KV)
				}
			}
			c.status = CacheStatus{Revision: changes.Revision, Stale: changes.Stale}
		})
	}
}
