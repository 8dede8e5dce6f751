package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
)

const (
	counterKey = "counter"
	// counterStride is how far the counter must move between two faults.
	counterStride = 200
)

// count takes a client through primary kills, a frozen primary and a rolling restart. The program gets the endpoints
// as further arguments. It must add 1 to the counter from many workers until its input ends, print how many calls it
// made, and fail if any did.
func count(ctx context.Context, c *cluster, program []string, fail func(error)) error {
	var output bytes.Buffer
	command := exec.CommandContext(ctx, program[0], append(program[1:], c.endpoints()...)...)
	command.Stdout, command.Stderr = &output, os.Stderr
	input, err := command.StdinPipe()
	if err != nil {
		return err
	}
	if err := command.Start(); err != nil {
		return err
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := command.Wait(); err != nil {
			fail(fmt.Errorf("%v: %w", program, err))
		}
	}()

	// An index below 0 strikes the primary.
	for _, fault := range []struct {
		node   int
		signal syscall.Signal
	}{{-1, syscall.SIGKILL}, {-1, syscall.SIGKILL}, {-1, syscall.SIGSTOP}, {0, syscall.SIGTERM}, {1, syscall.SIGTERM}, {2, syscall.SIGTERM}} {
		if err := c.awaitCounting(ctx, -1); err != nil {
			return err
		}
		if fault.node < 0 {
			fault.node, _ = c.primary(ctx)
		}
		log.Printf("node %d: %v", fault.node, fault.signal)
		if fault.signal == syscall.SIGSTOP {
			c.signal(fault.node, fault.signal)
		} else {
			c.end(fault.signal, fault.node)
		}
		if err := c.awaitCounting(ctx, fault.node); err != nil {
			return err
		}
		if err := c.heal(); err != nil {
			return err
		}
	}

	if err := input.Close(); err != nil {
		return err
	}
	<-ended
	sum, err := c.counter(ctx, 0, 0)
	if calls := strings.TrimSpace(output.String()); err == nil && calls != strconv.Itoa(sum) {
		return fmt.Errorf("%q calls left the counter at %d", calls, sum)
	} else if err == nil {
		log.Printf("passed: %d calls, each applied once", sum)
	}
	return err
}

// awaitCounting returns once every node but the absent one shows that the counter has moved on.
func (c *cluster) awaitCounting(ctx context.Context, absent int) error {
	start, err := c.counter(ctx, (absent+1)%nodeCount, 0)
	for node := 0; node < nodeCount && err == nil; node++ {
		if node != absent {
			_, err = c.counter(ctx, node, start+counterStride)
		}
	}
	return err
}

// counter waits until a node shows at least the given sum.
func (c *cluster) counter(ctx context.Context, node, sumMin int) (sum int, err error) {
	err = eventually(ctx, fmt.Sprint("the counter on node ", node), func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		found, err := c.nodes[node].client.Get(ctx, counterKey)
		if err == nil && len(found.Kvs) > 0 {
			sum, err = strconv.Atoi(string(found.Kvs[0].Value))
		}
		if err == nil && sum < sumMin {
			return fmt.Errorf("it stays at %d", sum)
		}
		return err
	})
	return sum, err
}
