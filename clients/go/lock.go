package flotilla

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// leaveTimeout bounds the revocation by which a waiter who gives up leaves the queue.
const leaveTimeout = time.Second

// A Lock is a place at the head of a queue of leased keys under NAME/. etcd's clients keep the same queue, so they can
// contend for the same name.
//
// A holder that is paused may lose it without knowing. So write through [Lock.Do], or put [Lock.Guard] in every
// transaction that needs the lock, and give [Lock.Fence] to any other system that it protects.
type Lock struct {
	lease *Lease
	key   string
	fence int64
}

// Lock waits for the lock until the context ends; contenders get it in the order in which they asked. It is released
// within the TTL of its holder's death.
func (c *Client) Lock(ctx context.Context, name string, ttl time.Duration) (*Lock, error) {
	lease, err := c.Lease(ctx, ttl)
	if err != nil {
		return nil, err
	}
	l := &Lock{lease: lease, key: fmt.Sprintf("%s/%x", name, lease.id)}
	waiting, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(lease.life, cancel)()
	if err = l.awaitTurn(waiting, Prefix(name+"/")); err == nil {
		return l, nil
	}
	if lease.life.Err() != nil {
		err = context.Cause(lease.life)
	}
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
	defer cancel()
	// If this fails, the place in the queue expires by itself.
	_ = lease.Revoke(leaving)
	return nil, err
}

// awaitTurn watches only the key before its own, so that a release wakes one waiter.
func (l *Lock) awaitTurn(ctx context.Context, queue Span) error {
	joined, err := l.lease.client.Do(ctx, Put{Key: l.key, Lease: l.lease.id})
	l.fence = joined.Header.Revision
	before := Range{Span: queue, Limit: 1, SortOrder: Descend, SortTarget: ByCreateRevision, MaxCreateRevision: l.fence - 1}
	for err == nil || errors.Is(err, ErrCompacted) {
		var ahead Result
		if ahead, err = l.Do(ctx, before); err != nil || len(ahead.Steps[0].KVs) == 0 {
			break
		}
		deletion := WatchRequest{Span: Key(ahead.Steps[0].KVs[0].Key), StartRevision: ahead.Header.Revision + 1, NoPuts: true}
		var watch *Watch
		if watch, err = l.lease.client.Watch(ctx, deletion); err == nil {
			_, err = watch.Next(ctx)
			watch.Close()
		}
	}
	return err
}

// Key is the holder's key in the queue.
func (l *Lock) Key() string { return l.key }

// Fence is higher for each later holder.
func (l *Lock) Fence() int64 { return l.fence }

// Guard holds only while the lock is still held.
func (l *Lock) Guard() Compare { return Key(l.key).CreateRevision(Equal, l.fence) }

// Do runs the operations in one transaction if the lock is still held, and otherwise fails with ErrLeaseNotFound.
func (l *Lock) Do(ctx context.Context, ops ...Op) (Result, error) {
	result, err := l.lease.client.Do(ctx, Txn{If: []Compare{l.Guard()}, Then: ops})
	if err == nil && !result.Succeeded {
		err = ErrLeaseNotFound
	} else if err == nil && len(result.Steps) != len(ops) {
		err = doubtIf(true, errMalformed)
	}
	return result, err
}

// Context ends once the lock can't be counted on. See [Lease.Context].
func (l *Lock) Context() context.Context { return l.lease.life }

// Unlock releases the lock now.
func (l *Lock) Unlock(ctx context.Context) error { return l.lease.Revoke(ctx) }
