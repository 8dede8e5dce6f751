package flotilla

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"

	flatbuffers "github.com/google/flatbuffers/go"

	"flotilla.example/flotilla/internal/schema"
)

func golden(name string) frame {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("../../schema/golden_frames.txt"))), "\n"+name+" ")
	line, _, _ := strings.Cut(rest, "\n")
	return must(readFrame(bufio.NewReader(bytes.NewReader(must(hex.DecodeString(line))))))
}

func TestRequestsAreTheGoldenFrames(t *testing.T) {
	encode := func(id uint64, op Op) frame {
		b, name := flatbuffers.NewBuilder(0), once{}
		if op.effect() != reads {
			name = once{session: 7, call: id, doneBelow: id}
		}
		return frame{kindRequest, id, finish(b, buildRequest(b, op, name))}
	}
	swap := Txn{If: []Compare{Key("greeting").Value(Equal, []byte("hello"))}, Then: []Op{Put{Key: "greeting", Value: []byte("bye")}}}
	for name, f := range map[string]frame{
		"go.put":   encode(1, Put{Key: "greeting", Value: []byte("hello")}),
		"go.get":   encode(2, Range{Span: Key("greeting")}),
		"go.txn":   encode(3, swap),
		"go.watch": {kindWatch, 4, WatchRequest{Span: Key("greeting"), StartRevision: 2}.encode(schema.WatchActionCreate)},
	} {
		if !bytes.Equal(f.appendTo(nil), golden(name).appendTo(nil)) {
			t.Errorf("the frame is now:\n%s %x", name, f.appendTo(nil))
		}
	}
}

func TestTheGoldenAnswersDecode(t *testing.T) {
	header := func(revision int64) Header { return Header{10, 11, revision, 2} }
	hello, bye := KeyValue{"greeting", []byte("hello"), 2, 2, 1, 0}, KeyValue{"greeting", []byte("bye"), 2, 3, 2, 0}
	equal(t, decodeInfo(golden("server.info").body), &info{Header: header(1), primary: 11, shardCount: 4, requestBytesMax: 1536 << 10})
	equal(t, decodeResult(golden("server.put").body), Result{Header: header(2)})
	equal(t, decodeResult(golden("server.get").body), Result{Header: header(2), KVs: []KeyValue{hello}, Count: 1})
	equal(t, decodeResult(golden("server.txn").body), Result{Header: header(3), Succeeded: true, Steps: []Result{{Header: header(3)}}})
	equal(t, decodeWatchResponse(golden("server.created").body), watchResponse{notice: schema.WatchNoticeCreated, revision: 3})
	equal(t, decodeWatchResponse(golden("server.events").body).events, []Event{{KV: hello}, {KV: bye}})
	equal(t, decodeFailure(golden("server.failure").body), ErrEmptyKey)
}

func TestDamagedAnswersAreErrorsAndNeverPanics(t *testing.T) {
	random, failures := rand.New(rand.NewPCG(1, 2)), 0
	for _, name := range []string{"server.info", "server.get", "server.txn", "server.events"} {
		whole := golden(name).body
		for range 2000 {
			body := bytes.Clone(whole)
			body[random.IntN(len(body))] = byte(random.Uint32())
			_, _ = decode(body, decodeInfo)
			_, _ = decode(body, decodeWatchResponse)
			_, _ = decode(body, new(conn).receiveResults)
			if _, err := decode(body, decodeResult); err != nil {
				equal(t, err, errMalformed)
				failures++
			}
		}
	}
	equal(t, failures > 0, true)
}

func TestRefusalsAreTheServers(t *testing.T) {
	source := must(os.ReadFile("../../src/api/error.rs"))
	for code, known := range refusals {
		if !regexp.MustCompile(fmt.Sprintf(` = %d, \w+, "%s";`, code, regexp.QuoteMeta(known.Message))).Match(source) {
			t.Errorf("the server has no error %d with the message %q", code, known.Message)
		}
	}
}

func TestABatchHoldsItsCallsInColumns(t *testing.T) {
	var b batch
	session := newSession()
	b.add(5, plainCall{schema.BatchOpPut, "abc", []byte("de")}, 9)
	b.add(6, plainCall{op: schema.BatchOpGet, key: "f"}, 0)
	body := b.flush(nil, session)[headerBytes:]
	table := schema.GetRootAsBatch(body, 0)
	equal(t, []uint64{table.Ids(0), table.Ids(1), table.Calls(0), table.Calls(1), table.Session()}, []uint64{5, 6, 9, 0, session.id})
	equal(t, []uint32{table.KeyLengths(0), table.KeyLengths(1), table.ValueLengths(0), table.ValueLengths(1)}, []uint32{3, 1, 2, 0})
	equal(t, []any{table.IdsLength(), table.Ops(1), string(table.DataBytes())}, []any{2, schema.BatchOpGet, "abcdef"})
	equal(t, len(body) <= 2*columnBytes+6+batchTableBytes, true)
	equal(t, b.flush(nil, session), nil)
}

func TestEndpointsParseInEverySpelling(t *testing.T) {
	for text, address := range map[string]string{"a.example:1": "a.example:1", "http://127.0.0.1:2/": "127.0.0.1:2", "https://[::1]": "[::1]:2379"} {
		parsed := must(parseEndpoint(text, nil))
		equal(t, []any{parsed.address, parsed.tls != nil}, []any{address, strings.HasPrefix(text, "https")})
	}
	for _, text := range []string{"", ":1", "a:b", "a:65536", "unix://a:1", "a/b:1", "[::1:1", "a b:1", "u@a:1"} {
		if _, err := parseEndpoint(text, nil); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func TestAPrefixEndsAfterItsLastByteThatCanGrow(t *testing.T) {
	equal(t, []Span{Prefix("a\xff"), Prefix("\x7f"), Prefix("\xff"), Prefix("")},
		[]Span{{"a\xff", "b"}, {"\x7f", "\x80"}, {"\xff", "\x00"}, {"\x00", "\x00"}})
}
