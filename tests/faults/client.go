package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

const (
	// attemptTimeout is shorter than some faults and longer than others, so both late answers and doubts occur.
	attemptTimeout    = 1500 * time.Millisecond
	pauseAfterFailure = 30 * time.Millisecond
)

// A protocol sends a request to a node. Its error is for what no fault explains, and fails the run.
type protocol interface {
	name() string
	send(ctx context.Context, node int, r request) (response, outcome, error)
}

var (
	origin        = time.Now()
	lastRequestID atomic.Int64
)

// A client sends one random request at a time.
type client struct {
	number   int
	protocol protocol
	// home is the node that it mostly uses. Were every request sent to a random one, all the clients would soon be
	// waiting for the same frozen node, and nothing would race with the failover.
	home     int
	watch    *watched
	pauseMax time.Duration
	random   *rand.Rand
}

func (c *client) do(ctx context.Context, node int, r request) (operation, error) {
	op := operation{client: c.number, via: fmt.Sprintf("%s to node %d", c.protocol.name(), node), request: r}
	var err error
	op.called = time.Since(origin)
	op.response, op.outcome, err = c.protocol.send(ctx, node, r)
	op.done = time.Since(origin)
	if err != nil {
		return op, fmt.Errorf("%+v: %w", op, err)
	}
	return op, nil
}

// work goes on until stop is set.
func (c *client) work(ctx context.Context, stop *atomic.Bool) (operations []operation, err error) {
	for !stop.Load() && ctx.Err() == nil {
		if c.random.IntN(200) == 0 {
			c.home = c.random.IntN(nodeCount)
		}
		op, err := c.do(ctx, c.home, c.invent())
		if operations = append(operations, op); err != nil {
			return operations, err
		}
		if op.outcome != answered {
			time.Sleep(pauseAfterFailure)
		}
		time.Sleep(time.Duration(c.random.Int64N(int64(c.pauseMax) + 1)))
	}
	return operations, nil
}

func (c *client) invent() request {
	keys := c.random.Perm(keyCount)
	on := func(verb verb, index int) step { return step{verb, keys[index], keys[index] + 1} }
	r := request{id: lastRequestID.Add(1)}
	switch c.random.IntN(9) {
	case 0:
		r.then = []step{on(read, 0)}
	case 1:
		r.then = readEverything.then
	case 2:
		r.then = []step{on(read, 0), on(read, 1), on(read, 2)}
	case 3, 4:
		r.then = []step{on(put, 0)}
	case 5:
		r.then = []step{on(read, 0), on(put, 0), on(put, 1), on(put, 2), on(put, 3), on(read, 1)}
	case 6:
		r.guards = []guard{c.watch.guardFor(keys[0])}
		r.then, r.otherwise = []step{on(put, 0)}, []step{on(read, 0)}
	case 7:
		r.guards = []guard{c.watch.guardFor(keys[0]), c.watch.guardFor(keys[1])}
		r.then, r.otherwise = []step{on(put, 1), on(remove, 2), on(put, 3)}, []step{on(read, 1), on(put, 4)}
	case 8:
		last := max(keys[0], keys[1])
		r.then = []step{{put, last, last + 1}, {remove, min(keys[0], keys[1]), last}}
	}
	return r
}
