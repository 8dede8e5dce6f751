package flotilla

import (
	"bytes"
	"encoding/binary"
	"iter"

	"flotilla.example/flotilla/internal/schema"
)

const (
	// batchBytesMax keeps a batch under the size at which a frame needs room in the server's budget.
	batchBytesMax = 48 << 10
	// plainBytesMax is the largest call that goes in a batch.
	plainBytesMax = 8 << 10
	// columnBytes is what a call takes in a batch besides its key and value.
	columnBytes = 8 + 1 + 4 + 4 + 8
	// batchTableBytes is more than a batch takes besides its calls.
	batchTableBytes = 160
)

// A plainCall is a put or a get of one key with no option, which can go in a batch.
type plainCall struct {
	op    schema.BatchOp
	key   string
	value []byte
}

func (p plainCall) sizeBytes() int { return columnBytes + len(p.key) + len(p.value) }

func asPlain(r request) (plain plainCall, ok bool) {
	switch r := r.(type) {
	case Put:
		return plainCall{schema.BatchOpPut, r.Key, r.Value}, r.Lease == 0 && !r.Previous && !r.KeepValue && !r.KeepLease
	case Range:
		plain = plainCall{op: schema.BatchOpGet, key: r.Span.Key}
		if r.Serializable {
			plain.op = schema.BatchOpSerializableGet
		}
		return plain, r == Range{Span: Key(r.Span.Key), Serializable: r.Serializable}
	}
	return plain, false
}

// batchRoom is how many bytes of calls a batch for this server holds.
func (i *info) batchRoom() int { return min(batchBytesMax, i.requestBytesMax-batchTableBytes) }

func (i *info) takesInBatch(plain plainCall) bool {
	return i.batchCallsMax > 0 && plain.sizeBytes() <= min(plainBytesMax, i.batchRoom())
}

// A batch gathers calls in columns, each already in its wire form.
type batch struct {
	ids, ops, keyLengths, valueLengths, numbers, data []byte
	builder                                           builder
}

func (b *batch) hasRoom(plain plainCall, server *info) bool {
	sizeBytes := len(b.ops)*columnBytes + len(b.data)
	return len(b.ops) < server.batchCallsMax && sizeBytes+plain.sizeBytes() <= server.batchRoom()
}

func (b *batch) add(id uint64, plain plainCall, number uint64) {
	b.ids = binary.LittleEndian.AppendUint64(b.ids, id)
	b.ops = append(b.ops, byte(plain.op))
	b.keyLengths = binary.LittleEndian.AppendUint32(b.keyLengths, uint32(len(plain.key)))
	b.valueLengths = binary.LittleEndian.AppendUint32(b.valueLengths, uint32(len(plain.value)))
	b.numbers = binary.LittleEndian.AppendUint64(b.numbers, number)
	b.data = append(append(b.data, plain.key...), plain.value...)
}

// column empties a column into a vector whose entries have the given size.
func (b *batch) column(column *[]byte, entryBytes int) offset {
	entries := *column
	*column = entries[:0]
	b.builder.Prep(max(entryBytes, 4), len(entries))
	vector := b.builder.CreateByteVector(entries)
	binary.LittleEndian.PutUint32(b.builder.Bytes[b.builder.Head():], uint32(len(entries)/entryBytes))
	return vector
}

// flush appends the batch's frame, if it has any call, and empties it.
func (b *batch) flush(out []byte, session *session) []byte {
	if len(b.ops) == 0 {
		return out
	}
	table := &b.builder
	table.Reset()
	data, ops, ids, numbers := b.column(&b.data, 1), b.column(&b.ops, 1), b.column(&b.ids, 8), b.column(&b.numbers, 8)
	keyLengths, valueLengths := b.column(&b.keyLengths, 4), b.column(&b.valueLengths, 4)
	schema.BatchStart(table)
	schema.BatchAddSession(table, session.id)
	schema.BatchAddDoneBelow(table, session.doneBelow.Load())
	schema.BatchAddIds(table, ids)
	schema.BatchAddOps(table, ops)
	schema.BatchAddKeyLengths(table, keyLengths)
	schema.BatchAddValueLengths(table, valueLengths)
	schema.BatchAddData(table, data)
	schema.BatchAddCalls(table, numbers)
	return frame{kindBatch, 0, finish(table, schema.BatchEnd(table))}.appendTo(out)
}

// results gives each answer of a RESULTS frame with its id. A key that was found is yet to be named.
func results(body []byte) iter.Seq2[uint64, Result] {
	return func(yield func(uint64, Result) bool) {
		table := schema.GetRootAsResults(body, 0)
		header, kinds, values := decodeHeader(table.Header(nil)), table.ResultsBytes(), table.ValuesBytes()
		require(table.IdsLength() == len(kinds) && table.RevisionsLength() == len(kinds))
		foundCount, foundMax := 0, min(table.StampsLength(), table.ValueLengthsLength())
		for index, kind := range kinds {
			header.Revision = table.Revisions(index)
			result := Result{Header: header}
			if schema.BatchResult(kind) == schema.BatchResultFound {
				var stamp schema.Stamp
				require(foundCount < foundMax && table.Stamps(&stamp, foundCount))
				length := table.ValueLengths(foundCount)
				require(int(length) <= len(values))
				result.KVs, result.Count = []KeyValue{stamped("", bytes.Clone(values[:length]), &stamp)}, 1
				values = values[length:]
				foundCount++
			}
			if !yield(table.Ids(index), result) {
				return
			}
		}
	}
}
