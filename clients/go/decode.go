package flotilla

import (
	"runtime"

	flatbuffers "github.com/google/flatbuffers/go"

	"flotilla.example/flotilla/internal/schema"
)

// txnDepthMax is how deep a server lets transactions nest.
const txnDepthMax = 128

// decode turns a failed bounds check into an error, since FlatBuffers has no verifier for Go.
func decode[T any](body []byte, read func([]byte) T) (value T, err error) {
	defer func() {
		if failure := recover(); failure != nil {
			if _, isBounds := failure.(runtime.Error); !isBounds && failure != errMalformed {
				panic(failure)
			}
			err = errMalformed
		}
	}()
	return read(body), nil
}

func require(isWellFormed bool) {
	if !isWellFormed {
		panic(errMalformed)
	}
}

// A decoder counts the entries of a body's vectors. Each takes four bytes of it at least, unless tables are shared, so
// a small body can't stand for a huge result.
type decoder struct{ entriesLeft int }

func newDecoder(body []byte) *decoder { return &decoder{len(body) / 4} }

func decodeVector[T any](d *decoder, length int, entry func(index int) T) []T {
	if length == 0 {
		return nil
	}
	d.entriesLeft -= length
	require(d.entriesLeft >= 0)
	entries := make([]T, length)
	for index := range entries {
		entries[index] = entry(index)
	}
	return entries
}

// info is what a server says of itself.
type info struct {
	Header
	primary     uint64
	primaryURLs []string
	// origin is the cluster whose backup this one was restored from, or 0.
	origin                      uint64
	requestBytesMax             int
	batchCallsMax               int
	shardCount, core, coreCount uint32
}

func decodeInfo(body []byte) *info {
	table := schema.GetRootAsInfo(body, 0)
	url := func(index int) string { return string(table.PrimaryUrls(index)) }
	return &info{
		Header:          decodeHeader(table.Header(nil)),
		primary:         table.Primary(),
		primaryURLs:     decodeVector(newDecoder(body), min(table.PrimaryUrlsLength(), advertisedMax), url),
		origin:          table.Origin(),
		requestBytesMax: int(table.RequestBytesMax()),
		batchCallsMax:   int(table.BatchCallsMax()),
		shardCount:      table.ShardCount(),
		core:            table.Core(),
		coreCount:       table.CoreCount(),
	}
}

func decodeHeader(header *schema.Header) Header {
	return Header{header.Cluster(), header.Member(), header.Revision(), header.Term()}
}

func decodeReplyHeader(body []byte) Header {
	var header schema.Header
	return decodeHeader(schema.GetRootAsReply(body, 0).Header(&header))
}

func decodeFailure(body []byte) *ServerError {
	table := schema.GetRootAsFailure(body, 0)
	return &ServerError{table.Code(), string(table.Message()), table.OutcomeUnknown()}
}

// failureOf gives the error that a FAILURE frame holds.
func failureOf(f frame) error {
	failure, err := decode(f.body, decodeFailure)
	if err != nil {
		return err
	}
	return failure
}

func stamped(key string, value []byte, stamp *schema.Stamp) KeyValue {
	if len(value) == 0 {
		value = nil
	}
	// Values share their frame, so an append to one must not reach the next.
	value = value[:len(value):len(value)]
	return KeyValue{key, value, stamp.CreateRevision(), stamp.ModRevision(), stamp.Version(), LeaseID(stamp.Lease())}
}

func decodeKeyValue(table *schema.KeyValue) KeyValue {
	var stamp schema.Stamp
	return stamped(string(table.KeyBytes()), table.ValueBytes(), table.Stamp(&stamp))
}

func bodyOf(reply *schema.Reply, kind schema.ReplyBody) ([]byte, offset) {
	var body flatbuffers.Table
	require(reply.BodyType() == kind && reply.Body(&body))
	return body.Bytes, body.Pos
}

func decodeResult(body []byte) Result {
	reply, header := schema.GetRootAsReply(body, 0), decodeReplyHeader(body)
	before := header
	if reply.BodyType() == schema.ReplyBodyTxnResult {
		var txn schema.TxnResult
		var last schema.Reply
		txn.Init(bodyOf(reply, schema.ReplyBodyTxnResult))
		if count := txn.StepsLength(); count > 0 && txn.Steps(&last, count-1) && last.AfterChange() {
			before.Revision--
		}
	}
	result := newDecoder(body).step(reply, before, header, 0)
	result.Header = header
	return result
}

// step takes the store's header from before and after the outermost transaction's changes.
func (d *decoder) step(reply *schema.Reply, before, after Header, depth int) Result {
	result := Result{Header: before}
	if reply.AfterChange() {
		result.Header = after
	}
	var kv schema.KeyValue
	switch kind := reply.BodyType(); kind {
	case schema.ReplyBodyRangeResult:
		var table schema.RangeResult
		table.Init(bodyOf(reply, kind))
		result.Count, result.More = table.Count(), table.More()
		result.KVs = decodeVector(d, table.KvsLength(), func(index int) KeyValue {
			table.Kvs(&kv, index)
			return decodeKeyValue(&kv)
		})
	case schema.ReplyBodyPutResult:
		var table schema.PutResult
		table.Init(bodyOf(reply, kind))
		if table.PrevKv(&kv) != nil {
			result.KVs = []KeyValue{decodeKeyValue(&kv)}
		}
	case schema.ReplyBodyDeleteResult:
		var table schema.DeleteResult
		table.Init(bodyOf(reply, kind))
		result.Count = table.Deleted()
		result.KVs = decodeVector(d, table.PrevKvsLength(), func(index int) KeyValue {
			table.PrevKvs(&kv, index)
			return decodeKeyValue(&kv)
		})
	case schema.ReplyBodyAddResult:
		var table schema.AddResult
		table.Init(bodyOf(reply, kind))
		result.Sum = table.Value()
	default:
		require(depth <= txnDepthMax)
		var table schema.TxnResult
		table.Init(bodyOf(reply, schema.ReplyBodyTxnResult))
		result.Succeeded = table.Succeeded()
		result.Steps = decodeVector(d, table.StepsLength(), func(index int) Result {
			var step schema.Reply
			table.Steps(&step, index)
			return d.step(&step, before, after, depth+1)
		})
	}
	return result
}

func decodeLease(body []byte) LeaseInfo {
	var table schema.LeaseInfo
	table.Init(bodyOf(schema.GetRootAsReply(body, 0), schema.ReplyBodyLeaseInfo))
	keys := decodeVector(newDecoder(body), table.KeysLength(), func(index int) string {
		var key schema.LeasedKey
		table.Keys(&key, index)
		return string(key.KeyBytes())
	})
	return LeaseInfo{decodeReplyHeader(body), LeaseID(table.Id()), table.TtlSeconds(), table.GrantedTtlSeconds(), keys}
}

func decodeLeases(body []byte) []LeaseID {
	var table schema.LeaseList
	table.Init(bodyOf(schema.GetRootAsReply(body, 0), schema.ReplyBodyLeaseList))
	return decodeVector(newDecoder(body), table.IdsLength(), func(index int) LeaseID { return LeaseID(table.Ids(index)) })
}

func decodeToken(body []byte) string {
	var table schema.AuthResult
	table.Init(bodyOf(schema.GetRootAsReply(body, 0), schema.ReplyBodyAuthResult))
	return string(table.Token())
}

type watchResponse struct {
	notice schema.WatchNotice
	// isRequested tells a progress notice that was asked for from one on the timer.
	isRequested, isFragment   bool
	revision, compactRevision int64
	events                    []Event
	refusal                   uint16
}

func decodeWatchResponse(body []byte) watchResponse {
	table := schema.GetRootAsWatchResponse(body, 0)
	events := decodeVector(newDecoder(body), table.EventsLength(), func(index int) Event {
		var entry schema.Event
		var kv schema.KeyValue
		table.Events(&entry, index)
		event := Event{KV: decodeKeyValue(entry.Kv(&kv))}
		if entry.PrevKv(&kv) != nil {
			previous := decodeKeyValue(&kv)
			event.Previous = &previous
		}
		return event
	})
	return watchResponse{
		table.Notice(), table.WatchId() < 0, table.Fragment(), table.Revision(), table.CompactRevision(), events, table.Error(),
	}
}
