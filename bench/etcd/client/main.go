// Command client drives a store through etcd's official Go client: as a cross-check of the load generator, whose
// flags and JSON it shares, and to take backups.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

var (
	endpoint    = flag.String("endpoints", "127.0.0.1:2379", "the one member to talk to")
	connections = flag.Int("connections", 8, "connections")
	inFlight    = flag.Int("in-flight", 512, "requests in flight, over all connections")
	keys        = flag.Int("keys", 100000, "keys, which get expects to exist")
	prefix      = flag.String("prefix", "/loadgen/", "a key is this and ten digits")
	valueSize   = flag.Int("value-size", 256, "bytes in a value")
	duration    = flag.Duration("duration", 10*time.Second, "how long to measure")
	warmUp      = flag.Duration("warm-up", 500*time.Millisecond, "how long to run before measuring")
)

type operation func(ctx context.Context, client *clientv3.Client, key string) error

func main() {
	flag.Parse()
	value := strings.Repeat("v", *valueSize)
	var err error
	switch flag.Arg(0) {
	case "put":
		err = measure(func(ctx context.Context, client *clientv3.Client, key string) error {
			_, err := client.Put(ctx, key, value)
			return err
		})
	case "get":
		err = measure(func(ctx context.Context, client *clientv3.Client, key string) error {
			found, err := client.Get(ctx, key)
			if err == nil && found.Count == 0 {
				return errors.New("a key is missing")
			}
			return err
		})
	case "backup":
		err = discardBackup()
	default:
		err = errors.New("usage: client [flags] put|get|backup")
	}
	if err != nil {
		log.Fatal(err)
	}
}

func connect() (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: []string{*endpoint}, DialTimeout: 5 * time.Second})
}

func measure(operate operation) error {
	clients := make([]*clientv3.Client, *connections)
	for index := range clients {
		var err error
		if clients[index], err = connect(); err != nil {
			return err
		}
	}
	var ops atomic.Int64
	var ended atomic.Bool
	workers, ctx := errgroup.WithContext(context.Background())
	for index := range *inFlight {
		workers.Go(func() error {
			for !ended.Load() {
				key := fmt.Sprintf("%s%010d", *prefix, rand.IntN(*keys))
				if err := operate(ctx, clients[index%len(clients)], key); err != nil {
					return err
				}
				ops.Add(1)
			}
			return nil
		})
	}
	time.Sleep(*warmUp)
	before, start := ops.Load(), time.Now()
	time.Sleep(*duration)
	rate := float64(ops.Load()-before) / time.Since(start).Seconds()
	ended.Store(true)
	if err := workers.Wait(); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]float64{"ops_per_s": rate})
}

func discardBackup() error {
	client, err := connect()
	if err != nil {
		return err
	}
	backup, err := client.SnapshotWithVersion(context.Background())
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, backup.Snapshot)
	return err
}
