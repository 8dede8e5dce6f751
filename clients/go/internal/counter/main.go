// Command counter adds to one key from 64 workers until its input ends, and prints the number of calls. Its arguments
// are the endpoints. The fault run checks the sum.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"sync/atomic"
	"time"

	"flotilla.example/flotilla"
)

const workerCount = 64

func main() {
	ctx := context.Background()
	client, err := flotilla.Connect(ctx, flotilla.Config{Endpoints: os.Args[1:], Timeout: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	var isOver atomic.Bool
	counts := make(chan int)
	for range workerCount {
		go func() {
			calls := 0
			for ; !isOver.Load(); calls++ {
				if _, err := client.Add(ctx, "counter", 1); err != nil {
					log.Fatal(err)
				}
			}
			counts <- calls
		}()
	}
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		log.Fatal(err)
	}
	isOver.Store(true)
	calls := 0
	for range workerCount {
		calls += <-counts
	}
	fmt.Println(calls)
}
