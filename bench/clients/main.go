// Command clients times the Go client, etcd's Go client and the adapter on one Flotilla, taking them in turn. It
// prints the medians of its rounds, and the CPU time that this process spent for each operation.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"flotilla.example/flotilla"
	"flotilla.example/flotilla/etcdadapter"
)

const (
	keyCount   = 10000
	rangeCount = 1000
	// rangePrefix has rangeCount of the keys.
	rangePrefix = "small/000"
	watchCount  = 32
)

var (
	endpoint = flag.String("endpoint", "127.0.0.1:2379", "the server")
	seconds  = flag.Float64("seconds", 2, "how long each trial lasts")
	rounds   = flag.Int("rounds", 3, "trials of each client at each work")

	small, large = make([]byte, 256), make([]byte, 16<<10)
	errMissing   = errors.New("a key is missing")
)

// A driver is one client. Its reads give the number of keys, and its watch gives a function that awaits events.
type driver struct {
	name  string
	put   func(ctx context.Context, key string, value []byte) error
	get   func(ctx context.Context, key string) (int, error)
	list  func(ctx context.Context, prefix string) (int, error)
	watch func(ctx context.Context, prefix string) (next func() (int, error), err error)
}

func native(client *flotilla.Client) driver {
	read := func(ctx context.Context, span flotilla.Span) (int, error) {
		kvs, err := client.List(ctx, span)
		return len(kvs), err
	}
	return driver{
		"native",
		func(ctx context.Context, key string, value []byte) error {
			_, err := client.Put(ctx, key, value)
			return err
		},
		func(ctx context.Context, key string) (int, error) { return read(ctx, flotilla.Key(key)) },
		func(ctx context.Context, prefix string) (int, error) { return read(ctx, flotilla.Prefix(prefix)) },
		func(ctx context.Context, prefix string) (func() (int, error), error) {
			watch, err := client.Watch(ctx, flotilla.WatchRequest{Span: flotilla.Prefix(prefix)})
			return func() (int, error) {
				changes, err := watch.Next(ctx)
				if err != nil {
					watch.Close()
				}
				return len(changes.Events), err
			}, err
		},
	}
}

func etcd(name string, client *clientv3.Client) driver {
	read := func(ctx context.Context, key string, options ...clientv3.OpOption) (int, error) {
		found, err := client.Get(ctx, key, options...)
		if err != nil {
			return 0, err
		}
		return len(found.Kvs), nil
	}
	texts := map[int]string{len(small): string(small), len(large): string(large)}
	return driver{
		name,
		func(ctx context.Context, key string, value []byte) error {
			_, err := client.Put(ctx, key, texts[len(value)])
			return err
		},
		func(ctx context.Context, key string) (int, error) { return read(ctx, key) },
		func(ctx context.Context, prefix string) (int, error) { return read(ctx, prefix, clientv3.WithPrefix()) },
		func(ctx context.Context, prefix string) (func() (int, error), error) {
			responses := client.Watch(ctx, prefix, clientv3.WithPrefix())
			return func() (int, error) {
				response := <-responses
				return len(response.Events), cmp.Or(response.Err(), ctx.Err())
			}, nil
		},
	}
}

func keysUnder(prefix string, count int) (keys []string) {
	for number := range count {
		keys = append(keys, fmt.Sprintf("%s/%06d", prefix, number))
	}
	return keys
}

// A work is done by its workers, each in a loop. Its step gives the number of operations that it made.
type work struct {
	name    string
	workers int
	start   func(ctx context.Context, d driver, worker int) (step func() (int, error), err error)
}

func puts(name string, workers int, keys []string, value []byte) work {
	return work{name, workers, func(ctx context.Context, d driver, _ int) (func() (int, error), error) {
		return func() (int, error) { return 1, d.put(ctx, keys[rand.IntN(len(keys))], value) }, nil
	}}
}

func expect(want, got int, err error) (int, error) {
	if err == nil && got != want {
		err = errMissing
	}
	return 1, err
}

func gets(name string, workers int, keys []string) work {
	return work{name, workers, func(ctx context.Context, d driver, _ int) (func() (int, error), error) {
		return func() (int, error) {
			count, err := d.get(ctx, keys[rand.IntN(len(keys))])
			return expect(1, count, err)
		}, nil
	}}
}

var ranges = work{"range of 1,000 keys, 8 in flight", 8, func(ctx context.Context, d driver, _ int) (func() (int, error), error) {
	return func() (int, error) {
		count, err := d.list(ctx, rangePrefix)
		return expect(rangeCount, count, err)
	}, nil
}}

// Half of the workers of watches write, and only the events that the others get are counted.
var watches = work{"events, 32 watches and 32 writers", 2 * watchCount, func(ctx context.Context, d driver, worker int) (func() (int, error), error) {
	if worker < watchCount {
		return d.watch(ctx, "watched/")
	}
	return func() (int, error) { return 0, d.put(ctx, "watched/key", small) }, nil
}}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

func trial(w work, d driver) (rate, cpuMicroseconds float64, err error) {
	running, stop := context.WithCancel(context.Background())
	defer stop()
	var operations atomic.Int64
	workers, ctx := errgroup.WithContext(running)
	for worker := range w.workers {
		workers.Go(func() error {
			step, err := w.start(ctx, d, worker)
			for count := 0; err == nil; operations.Add(int64(count)) {
				count, err = step()
			}
			if running.Err() != nil {
				return nil
			}
			return err
		})
	}
	duration := time.Duration(*seconds * float64(time.Second))
	time.Sleep(duration / 8)
	before, cpuBefore, start := operations.Load(), cpuSeconds(), time.Now()
	time.Sleep(duration)
	count, cpu, elapsed := float64(operations.Load()-before), cpuSeconds()-cpuBefore, time.Since(start)
	stop()
	return count / elapsed.Seconds(), cpu * 1e6 / count, workers.Wait()
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func main() {
	if flag.Parse(); *rounds < 1 || *seconds <= 0 {
		log.Fatal("rounds and seconds must be positive")
	}
	ctx, config := context.Background(), clientv3.Config{Endpoints: []string{*endpoint}}
	client := must(flotilla.Connect(ctx, flotilla.Config{Endpoints: config.Endpoints, Timeout: time.Minute}))
	drivers := []driver{etcd("clientv3", must(clientv3.New(config))), etcd("adapter", must(etcdadapter.New(config))), native(client)}
	smallKeys, largeKeys := keysUnder("small", keyCount), keysUnder("large", keyCount/10)
	var filling errgroup.Group
	filling.SetLimit(256)
	for value, keys := range map[*[]byte][]string{&small: smallKeys, &large: largeKeys} {
		for _, key := range keys {
			filling.Go(func() error { return native(client).put(ctx, key, *value) })
		}
	}
	must(0, filling.Wait())

	fmt.Println("| Go | Client | A second | Against clientv3 | Client CPU for each, µs |\n|---|---|---|---|---|")
	for _, w := range []work{
		puts("put, 512 in flight", 512, smallKeys, small), gets("get, 512 in flight", 512, smallKeys),
		puts("put, 1 in flight", 1, smallKeys, small), gets("get, 1 in flight", 1, smallKeys),
		puts("put of 16 KiB, 64 in flight", 64, largeKeys, large), gets("get of 16 KiB, 64 in flight", 64, largeKeys),
		ranges, watches,
	} {
		rates, costs := make([][]float64, len(drivers)), make([][]float64, len(drivers))
		for range *rounds {
			for index, d := range drivers {
				rate, cost, err := trial(w, d)
				rates[index], costs[index] = append(rates[index], must(rate, err)), append(costs[index], cost)
				// Each trial starts with no history. A revision can be compacted only once.
				must(client.Compact(ctx, must(client.Put(ctx, "mark", nil)), true))
			}
		}
		for index, d := range drivers {
			rate := median(rates[index])
			fmt.Printf("| %s | %s | %.0f | %.1fx | %.1f |\n", w.name, d.name, rate, rate/median(rates[0]), median(costs[index]))
		}
	}
}
