package main

import (
	"context"
	"log"
	"math/rand/v2"
	"syscall"
	"time"
)

// A scene gives a fault its parts to play.
type scene struct {
	*cluster
	primary, follower, other int
	cut                      linkState
}

func (s scene) cutBothWays(a, b int) {
	s.network.set(a, b, s.cut)
	s.network.set(b, a, s.cut)
}

type fault struct {
	name    string
	inflict func(scene)
}

var faults = []fault{
	{"kill the primary", func(s scene) { s.kill(s.primary) }},
	{"kill a follower", func(s scene) { s.kill(s.follower) }},
	{"kill the primary and a follower", func(s scene) { s.kill(s.primary, s.follower) }},
	{"kill all", func(s scene) { s.kill(s.primary, s.follower, s.other) }},
	{"freeze the primary", func(s scene) { s.signal(s.primary, syscall.SIGSTOP) }},
	{"freeze a follower", func(s scene) { s.signal(s.follower, syscall.SIGSTOP) }},
	{"isolate the primary", func(s scene) { s.cutBothWays(s.primary, s.follower); s.cutBothWays(s.primary, s.other) }},
	{"isolate a follower", func(s scene) { s.cutBothWays(s.follower, s.primary); s.cutBothWays(s.follower, s.other) }},
	{"part the primary from one follower", func(s scene) { s.cutBothWays(s.primary, s.follower) }},
	{"make the primary deaf", func(s scene) {
		s.network.set(s.follower, s.primary, linkSilent)
		s.network.set(s.other, s.primary, linkSilent)
	}},
	{"make the primary mute", func(s scene) {
		s.network.set(s.primary, s.follower, linkSilent)
		s.network.set(s.primary, s.other, linkSilent)
	}},
}

// A nemesis deals the faults from a shuffled deck, so that even a short run meets many kinds.
type nemesis struct {
	cluster   *cluster
	random    *rand.Rand
	deck      []int
	inflicted int
}

func (n *nemesis) pause(ctx context.Context, longest time.Duration) {
	select {
	case <-time.After(time.Duration(n.random.Int64N(int64(longest)))):
	case <-ctx.Done():
	}
}

func (n *nemesis) inflict(ctx context.Context) {
	if len(n.deck) == 0 {
		n.deck = n.random.Perm(len(faults))
	}
	fault := faults[n.deck[0]]
	n.deck = n.deck[1:]
	primary, _ := n.cluster.primary(ctx)
	turn := 1 + n.random.IntN(2)
	cut := []linkState{linkSilent, linkReset}[n.random.IntN(2)]
	s := scene{n.cluster, primary, (primary + turn) % nodeCount, (primary + nodeCount - turn) % nodeCount, cut}
	log.Printf("  %s (primary %d, follower %d)", fault.name, s.primary, s.follower)
	fault.inflict(s)
	n.inflicted++
}

// rage inflicts faults, now and then one on top of another, for about the duration. It leaves none in force.
func (n *nemesis) rage(ctx context.Context, duration time.Duration) error {
	for end := time.Now().Add(duration); time.Now().Before(end) && ctx.Err() == nil; {
		n.pause(ctx, 1500*time.Millisecond)
		n.inflict(ctx)
		if n.random.IntN(3) == 0 {
			n.pause(ctx, time.Second)
			n.inflict(ctx)
		}
		n.pause(ctx, 2500*time.Millisecond)
		if err := n.cluster.heal(); err != nil {
			return err
		}
	}
	return nil
}
