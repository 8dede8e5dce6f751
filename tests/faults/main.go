// Command faults kills, freezes and parts three real nodes while clients use them through both protocols. It checks
// that the history is strictly serializable, that the watch on each node shows exactly that history, that the
// replicas' hashes are equal, and that the cluster serves again once it is healed.
//
// Given a program after its flags, it checks that program's counting through failovers instead: see count.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const (
	clientCount   = 9
	roundDuration = 10 * time.Second
	checkTimeout  = time.Minute
)

var (
	binary   = flag.String("flotilla", "", "the server's binary")
	duration = flag.Duration("duration", 30*time.Minute, "how long to run")
	parent   = flag.String("directory", ".", "where to make the run's directory; it needs a real file system")
	seed     = flag.Uint64("seed", rand.Uint64(), "chooses the faults and requests, though not how they interleave")
	pauseMax = flag.Duration("pause", 30*time.Millisecond, "the longest pause between a client's requests")
)

func main() {
	flag.Parse()
	log.SetFlags(log.Ltime | log.Lmicroseconds | log.LUTC)
	if *binary == "" || *duration <= 0 || *pauseMax < 0 {
		flag.Usage()
		os.Exit(2)
	}
	directory, err := os.MkdirTemp(*parent, "run-")
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("seed %d", *seed)
	if err := test(directory); err != nil {
		log.Fatalf("FAILED: %v\nThe nodes' data and logs, and any failed history, are in %s", err, directory)
	}
	if err := os.RemoveAll(directory); err != nil {
		log.Fatal(err)
	}
}

func test(directory string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	cluster, err := newCluster(*binary, directory, fail)
	if err != nil {
		return err
	}
	defer cluster.kill(0, 1, 2)
	if err := cluster.heal(); err != nil {
		return err
	}
	if flag.NArg() > 0 {
		err := count(ctx, cluster, flag.Args(), fail)
		return cmp.Or(context.Cause(ctx), err)
	}
	r, err := newRun(ctx, directory, cluster)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	for node, watch := range r.watches {
		go func() {
			fail(fmt.Errorf("the watch on node %d: %w", node, watch.follow(ctx, cluster.nodes[node].client)))
		}()
	}

	// A first round with no time for faults waits for the cluster to form.
	err = r.round(ctx, 0)
	clear(r.writes)
	for end := time.Now().Add(*duration); err == nil && time.Now().Before(end); {
		err = r.round(ctx, min(roundDuration, time.Until(end)))
	}
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return err
	}
	for _, client := range r.clients {
		if name := client.protocol.name(); r.writes[name] == 0 {
			return fmt.Errorf("no write was acknowledged through %s", name)
		}
	}
	_, term := cluster.primary(ctx)
	log.Printf("passed: %d faults, term %d, operations %v, %d writes in doubt applied, writes acknowledged %v",
		r.nemesis.inflicted, term, r.outcomes, r.checker.doubtsApplied, r.writes)
	return nil
}

func newRun(ctx context.Context, directory string, cluster *cluster) (*run, error) {
	r := &run{
		directory: directory,
		cluster:   cluster,
		nemesis:   &nemesis{cluster: cluster, random: rand.New(rand.NewPCG(*seed, clientCount))},
		checker:   newChecker(checkTimeout),
		outcomes:  map[outcome]int{},
		writes:    map[string]int{},
	}
	for node := range r.watches {
		r.watches[node] = newWatched()
	}
	protocols := []protocol{grpcProtocol{cluster}}
	for _, exactlyOnce := range []bool{false, true} {
		native, err := newNativeProtocol(ctx, cluster, exactlyOnce)
		if err != nil {
			return nil, err
		}
		protocols = append(protocols, native)
	}
	for number := range clientCount {
		home := number / len(protocols) % nodeCount
		random := rand.New(rand.NewPCG(*seed, uint64(number)))
		r.clients = append(r.clients, &client{number, protocols[number%len(protocols)], home, r.watches[home], *pauseMax, random})
	}
	return r, nil
}
