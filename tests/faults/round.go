package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// recoveryTimeout is how long a healed cluster may take over anything. It is generous, for a busy machine.
const recoveryTimeout = time.Minute

// A run is one cluster under test, and all that watches it.
type run struct {
	directory string
	cluster   *cluster
	nemesis   *nemesis
	clients   []*client
	watches   [nodeCount]*watched
	checker   *checker
	outcomes  map[outcome]int
	// writes counts the acknowledged ones, by protocol.
	writes map[string]int
}

// eventually retries until the attempt succeeds.
func eventually(ctx context.Context, what string, attempt func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, recoveryTimeout)
	defer cancel()
	for {
		err := attempt(ctx)
		if err == nil {
			return nil
		} else if ctx.Err() != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
		time.Sleep(pauseAfterFailure)
	}
}

// round puts the cluster under load and faults, heals it, and checks all that happened.
func (r *run) round(ctx context.Context, duration time.Duration) error {
	operations, err := r.suffer(ctx, duration)
	if err != nil {
		return err
	}
	closing, err := r.proveRecovery(ctx)
	if err != nil {
		return err
	}
	operations = append(operations, closing...)
	revision := operations[len(operations)-1].response.revision
	changes, err := r.agreedChanges(ctx, revision)
	if err == nil {
		err = r.checker.check(operations, changes)
	}
	if err != nil {
		return errors.Join(err, r.saveEvidence(operations, changes))
	}
	for _, op := range operations {
		r.outcomes[op.outcome]++
		if op.outcome == answered && op.request.mayWrite() {
			r.writes[r.clients[op.client].protocol.name()]++
		}
	}
	log.Printf("checked %d operations, up to revision %d", len(operations), revision)
	return r.compareHashes(ctx, revision)
}

func (r *run) suffer(ctx context.Context, duration time.Duration) ([]operation, error) {
	var stop atomic.Bool
	histories := make([][]operation, len(r.clients))
	group, ctx := errgroup.WithContext(ctx)
	for index, client := range r.clients {
		group.Go(func() (err error) {
			histories[index], err = client.work(ctx, &stop)
			return err
		})
	}
	// Every watch is past the last round, so its history may go. A fault may well stop this, and that does no harm.
	group.Go(func() error {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		_, _ = r.cluster.nodes[0].client.Compact(ctx, r.checker.state.revision)
		return nil
	})
	group.Go(func() error {
		defer stop.Store(true)
		return r.nemesis.rage(ctx, duration)
	})
	err := group.Wait()
	return slices.Concat(histories...), err
}

// proveRecovery has a write acknowledged through each node, and then reads everything.
func (r *run) proveRecovery(ctx context.Context) (operations []operation, err error) {
	insist := func(node int, steps []step) error {
		return eventually(ctx, fmt.Sprintf("node %d does not serve, though no fault is in force", node), func(ctx context.Context) error {
			op, err := r.clients[node].do(ctx, node, request{id: lastRequestID.Add(1), then: steps})
			if operations = append(operations, op); op.outcome != answered {
				return cmp.Or(err, fmt.Errorf("the last request was %s", op.outcome))
			}
			return nil
		})
	}
	for node := range nodeCount {
		if err := insist(node, []step{{put, node, node + 1}}); err != nil {
			return nil, err
		}
	}
	err = insist(0, readEverything.then)
	return operations, err
}

// agreedChanges gives what the watches on all the nodes showed in this round.
func (r *run) agreedChanges(ctx context.Context, revision int64) ([][]pair, error) {
	var shown [nodeCount][][]pair
	for node, watch := range r.watches {
		err := eventually(ctx, fmt.Sprintf("the watch on node %d", node), func(context.Context) (err error) {
			shown[node], err = watch.take(revision)
			return err
		})
		if err != nil {
			return shown[0], err
		}
		for index, changes := range shown[node] {
			if !slices.Equal(changes, shown[0][index]) {
				return shown[0], fmt.Errorf("the watch on node 0 showed %+v, and on node %d %+v", shown[0][index], node, changes)
			}
		}
	}
	return shown[0], nil
}

// compareHashes allows for a compaction that is still on its way, since a hash covers only what is not compacted.
func (r *run) compareHashes(ctx context.Context, revision int64) error {
	var hashes [nodeCount]uint32
	err := eventually(ctx, "can't get the replicas' hashes", func(ctx context.Context) error {
		var compacted [nodeCount]int64
		for number, node := range r.cluster.nodes {
			reply, err := node.client.HashKV(ctx, node.clientAddress, revision)
			if err != nil {
				return err
			}
			hashes[number], compacted[number] = reply.Hash, reply.CompactRevision
		}
		if slices.Min(compacted[:]) != slices.Max(compacted[:]) {
			return fmt.Errorf("they are compacted to %v", compacted)
		}
		return nil
	})
	if err == nil && slices.Min(hashes[:]) != slices.Max(hashes[:]) {
		return fmt.Errorf("the replicas differ at revision %d: their hashes are %v", revision, hashes)
	}
	return err
}

func (r *run) saveEvidence(operations []operation, changes [][]pair) error {
	var text strings.Builder
	fmt.Fprintf(&text, "started at %s\nthe round began with %+v\n", origin.UTC().Format(time.RFC3339Nano), r.checker.state)
	slices.SortFunc(operations, func(a, b operation) int { return cmp.Compare(a.called, b.called) })
	for _, op := range operations {
		fmt.Fprintf(&text, "%v to %v, client %d, %s: %+v %s %+v\n", op.called, op.done, op.client, op.via, op.request, op.outcome, op.response)
	}
	for _, revision := range changes {
		fmt.Fprintf(&text, "watched %+v\n", revision)
	}
	return os.WriteFile(filepath.Join(r.directory, "history.txt"), []byte(text.String()), 0o600)
}
