// An example client of Flotilla's native protocol, written from docs/protocol.md and schema/.
//
//	example live HOST:PORT    takes a tour of a server
//	example golden FILE       takes the same tour of recorded answers, and checks the frames that it sends
package main

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"flotilla/example/native"
	"flotilla/example/schema"
)

const codeEmptyKey = 1

func must[T any](value T, err error) T {
	expect(err == nil, err)
	return value
}

func expect(holds bool, otherwise any) {
	if !holds {
		log.Fatalf("unexpected: %v", otherwise)
	}
}

func tour(wire io.ReadWriter, session uint64) {
	client := must(native.Greet(wire, session))
	expect(client.Info.ShardCount > 0, client.Info)

	revision := must(client.Put("greeting", "hello"))
	kvs := must(client.Get("greeting"))
	expect(len(kvs) == 1 && string(kvs[0].Value) == "hello" && kvs[0].Stamp.ModRevision == revision, kvs)
	expect(must(client.Swap("greeting", "hello", "bye")), "the swap failed")

	var values []string
	err := client.Watch("greeting", revision, func(event *schema.EventT) bool {
		values = append(values, string(event.Kv.Value))
		return len(values) < 2
	})
	expect(err == nil, err)
	expect(slices.Equal(values, []string{"hello", "bye"}), values)

	var failure *native.Failure
	_, err = client.Get("")
	expect(errors.As(err, &failure) && failure.Code == codeEmptyKey && !failure.OutcomeUnknown, err)
}

// recording plays a server's part, and keeps each write.
type recording struct {
	io.Reader
	sent [][]byte
}

func (recording *recording) Write(frame []byte) (int, error) {
	recording.sent = append(recording.sent, frame)
	return len(frame), nil
}

func checkGolden(path string) {
	golden := map[string]string{}
	for line := range strings.Lines(string(must(os.ReadFile(path)))) {
		name, frame, _ := strings.Cut(strings.TrimSpace(line), " ")
		golden[name] = frame
	}
	answers := []byte(native.Preface)
	for _, name := range []string{"info", "put", "get", "txn", "created", "events", "failure"} {
		answers = append(answers, must(hex.DecodeString(golden["server."+name]))...)
	}
	server := &recording{Reader: bytes.NewReader(answers)}
	tour(server, 7)

	var changed []string
	for index, name := range []string{"go.put", "go.get", "go.txn", "go.watch"} {
		if frame := hex.EncodeToString(server.sent[1+index]); frame != golden[name] {
			changed = append(changed, fmt.Sprintf("\n%s %s", name, frame))
		}
	}
	expect(changed == nil, "the frames are now:"+strings.Join(changed, ""))
}

func main() {
	switch {
	case len(os.Args) == 3 && os.Args[1] == "golden":
		checkGolden(os.Args[2])
	case len(os.Args) == 3 && os.Args[1] == "live":
		connection := must(net.Dial("tcp", os.Args[2]))
		must(0, connection.SetDeadline(time.Now().Add(time.Minute)))
		tour(connection, rand.Uint64())
	default:
		log.Fatal("usage: example live HOST:PORT | example golden FILE")
	}
	fmt.Println("go:", os.Args[1], "ok")
}
