package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// watched is what one watch of every key has shown, through all the faults of a run.
type watched struct {
	mutex    sync.Mutex
	revision int64
	// changes has the revisions not yet taken, up to revision.
	changes [][]pair
	mods    [keyCount]int64
}

func newWatched() *watched { return &watched{revision: emptyStore.revision} }

// follow returns when the watch ends, which it never should.
func (w *watched) follow(ctx context.Context, client *clientv3.Client) error {
	for notice := range client.Watch(ctx, keyPrefix, clientv3.WithPrefix(), clientv3.WithRev(emptyStore.revision+1)) {
		if err := notice.Err(); err != nil {
			return err
		}
		var changes []pair
		for _, event := range notice.Events {
			changes = append(changes, pairOf(event.Kv))
		}
		if err := w.add(changes); err != nil {
			return err
		}
	}
	return errors.New("it was closed")
}

// add takes one response. Only the test writes, so every revision must appear.
func (w *watched) add(changes []pair) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for index, change := range changes {
		if change.mod == w.revision+1 {
			w.revision++
			w.changes = append(w.changes, nil)
		} else if change.mod != w.revision || index == 0 {
			return fmt.Errorf("event %d of a response has revision %d, after %d", index, change.mod, w.revision)
		}
		w.changes[len(w.changes)-1] = append(w.changes[len(w.changes)-1], change)
		if change.key >= 0 {
			w.mods[change.key] = min(change.version, 1) * change.mod
		}
	}
	return nil
}

// guardFor gives a guard that holds unless the key has changed since the watch's last event.
func (w *watched) guardFor(key int) guard {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return guard{key, w.mods[key]}
}

// take gives the changes up to a revision, once.
func (w *watched) take(revision int64) ([][]pair, error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	count := len(w.changes) - int(w.revision-revision)
	if w.revision < revision || count < 0 {
		return nil, fmt.Errorf("it is at revision %d, and the store at %d", w.revision, revision)
	}
	taken := w.changes[:count:count]
	w.changes = w.changes[count:]
	return taken, nil
}
