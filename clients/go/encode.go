package flotilla

import (
	"time"

	flatbuffers "github.com/google/flatbuffers/go"

	"flotilla.example/flotilla/internal/schema"
)

type (
	builder = flatbuffers.Builder
	offset  = flatbuffers.UOffsetT
)

// An effect says where a request may go, and whether it may be sent again when an attempt is in doubt.
type effect uint8

const (
	// reads may go to any member, any number of times.
	reads effect = iota
	// repeats is as harmless to send again, but is best sent to the primary.
	repeats
	// writesOnce may be sent again if it is numbered.
	writesOnce
	// writes must not be sent again.
	writes
)

type request interface {
	effect() effect
	build(b *builder) (schema.RequestBody, offset)
}

// once names a write, unless its call is 0.
type once struct {
	session, call, doneBelow uint64
	// isRetry says that an earlier attempt may have been applied, after the revision since.
	isRetry bool
	since   int64
}

// finish gives bytes that are good until the builder's next use.
func finish(b *builder, root offset) []byte {
	b.Finish(root)
	return b.FinishedBytes()
}

func buildRequest(b *builder, r request, once once) offset {
	kind, body := r.build(b)
	schema.RequestStart(b)
	if once.isRetry {
		schema.RequestAddRetrySince(b, once.since)
	}
	if once.call != 0 {
		schema.RequestAddOnce(b, schema.CreateOnce(b, once.session, once.call, once.doneBelow))
	}
	schema.RequestAddBody(b, body)
	schema.RequestAddBodyType(b, kind)
	return schema.RequestEnd(b)
}

// An empty vector is left out, which the offset 0 does.
func buildKey(b *builder, key string) offset {
	if key == "" {
		return 0
	}
	return b.CreateString(key)
}

func buildValue(b *builder, value []byte) offset {
	if len(value) == 0 {
		return 0
	}
	return b.CreateByteVector(value)
}

func buildTables[T any](b *builder, items []T, build func(T) offset) offset {
	if len(items) == 0 {
		return 0
	}
	tables := make([]offset, len(items))
	for index, item := range items {
		tables[index] = build(item)
	}
	return b.CreateVectorOfTables(tables)
}

func (r Range) build(b *builder) (schema.RequestBody, offset) {
	key, end := buildKey(b, r.Span.Key), buildKey(b, r.Span.End)
	schema.RangeRequestStart(b)
	schema.RangeRequestAddLimit(b, r.Limit)
	schema.RangeRequestAddRevision(b, r.Revision)
	schema.RangeRequestAddMinRevision(b, r.MinRevision)
	schema.RangeRequestAddMinModRevision(b, r.MinModRevision)
	schema.RangeRequestAddMaxModRevision(b, r.MaxModRevision)
	schema.RangeRequestAddMinCreateRevision(b, r.MinCreateRevision)
	schema.RangeRequestAddMaxCreateRevision(b, r.MaxCreateRevision)
	schema.RangeRequestAddKey(b, key)
	schema.RangeRequestAddEnd(b, end)
	schema.RangeRequestAddSerializable(b, r.Serializable)
	schema.RangeRequestAddKeysOnly(b, r.KeysOnly)
	schema.RangeRequestAddCountOnly(b, r.CountOnly)
	schema.RangeRequestAddSortOrder(b, schema.SortOrder(r.SortOrder))
	schema.RangeRequestAddSortTarget(b, schema.SortTarget(r.SortTarget))
	return schema.RequestBodyRangeRequest, schema.RangeRequestEnd(b)
}

func (p Put) build(b *builder) (schema.RequestBody, offset) {
	key, value := buildKey(b, p.Key), buildValue(b, p.Value)
	schema.PutStart(b)
	schema.PutAddLease(b, int64(p.Lease))
	schema.PutAddKey(b, key)
	schema.PutAddValue(b, value)
	schema.PutAddPrevKv(b, p.Previous)
	schema.PutAddIgnoreValue(b, p.KeepValue)
	schema.PutAddIgnoreLease(b, p.KeepLease)
	return schema.RequestBodyPut, schema.PutEnd(b)
}

func (d Delete) build(b *builder) (schema.RequestBody, offset) {
	key, end := buildKey(b, d.Span.Key), buildKey(b, d.Span.End)
	schema.DeleteStart(b)
	schema.DeleteAddKey(b, key)
	schema.DeleteAddEnd(b, end)
	schema.DeleteAddPrevKv(b, d.Previous)
	return schema.RequestBodyDelete, schema.DeleteEnd(b)
}

func (a Add) build(b *builder) (schema.RequestBody, offset) {
	key := buildKey(b, a.Key)
	schema.AddStart(b)
	schema.AddAddDelta(b, a.Delta)
	schema.AddAddKey(b, key)
	return schema.RequestBodyAdd, schema.AddEnd(b)
}

func (c Compare) build(b *builder) offset {
	key, end, value := buildKey(b, c.span.Key), buildKey(b, c.span.End), buildValue(b, c.value)
	schema.CompareStart(b)
	schema.CompareAddNumber(b, c.number)
	schema.CompareAddKey(b, key)
	schema.CompareAddEnd(b, end)
	schema.CompareAddValue(b, value)
	schema.CompareAddOperator(b, schema.CompareOperator(c.operator))
	schema.CompareAddTarget(b, c.target)
	return schema.CompareEnd(b)
}

func (t Txn) build(b *builder) (schema.RequestBody, offset) {
	step := func(op Op) offset { return buildRequest(b, op, once{}) }
	compares := buildTables(b, t.If, func(c Compare) offset { return c.build(b) })
	success, failure := buildTables(b, t.Then, step), buildTables(b, t.Else, step)
	schema.TxnStart(b)
	schema.TxnAddCompare(b, compares)
	schema.TxnAddSuccess(b, success)
	schema.TxnAddFailure(b, failure)
	return schema.RequestBodyTxn, schema.TxnEnd(b)
}

type take Span

func (take) effect() effect { return writesOnce }

func (t take) build(b *builder) (schema.RequestBody, offset) {
	key, end := buildKey(b, t.Key), buildKey(b, t.End)
	schema.TakeStart(b)
	schema.TakeAddKey(b, key)
	schema.TakeAddEnd(b, end)
	return schema.RequestBodyTake, schema.TakeEnd(b)
}

type expiring struct {
	write Op
	ttl   time.Duration
}

func (expiring) effect() effect { return writesOnce }

func (e expiring) build(b *builder) (schema.RequestBody, offset) {
	write := buildRequest(b, e.write, once{})
	schema.ExpiringStart(b)
	schema.ExpiringAddTtlMilliseconds(b, (uint64(max(e.ttl, 0))+uint64(time.Millisecond)-1)/uint64(time.Millisecond))
	schema.ExpiringAddWrite(b, write)
	return schema.RequestBodyExpiring, schema.ExpiringEnd(b)
}

type compaction struct {
	revision int64
	physical bool
}

func (compaction) effect() effect { return writes }

func (c compaction) build(b *builder) (schema.RequestBody, offset) {
	schema.CompactStart(b)
	schema.CompactAddRevision(b, c.revision)
	schema.CompactAddPhysical(b, c.physical)
	return schema.RequestBodyCompact, schema.CompactEnd(b)
}

type leaseRequest struct {
	action     schema.LeaseAction
	id         LeaseID
	ttlSeconds int64
	keys       bool
}

func (r leaseRequest) effect() effect {
	if r.action == schema.LeaseActionGrant || r.action == schema.LeaseActionRevoke {
		return writesOnce
	}
	return repeats
}

func (r leaseRequest) build(b *builder) (schema.RequestBody, offset) {
	schema.LeaseRequestStart(b)
	schema.LeaseRequestAddId(b, int64(r.id))
	schema.LeaseRequestAddTtlSeconds(b, r.ttlSeconds)
	schema.LeaseRequestAddAction(b, r.action)
	schema.LeaseRequestAddKeys(b, r.keys)
	return schema.RequestBodyLeaseRequest, schema.LeaseRequestEnd(b)
}

type authentication struct{ user, password string }

func (authentication) effect() effect { return repeats }

func (a authentication) build(b *builder) (schema.RequestBody, offset) {
	user, password := b.CreateString(a.user), b.CreateString(a.password)
	schema.AuthRequestStart(b)
	schema.AuthRequestAddUser(b, user)
	schema.AuthRequestAddPassword(b, password)
	schema.AuthRequestAddAction(b, schema.AuthActionAuthenticate)
	return schema.RequestBodyAuthRequest, schema.AuthRequestEnd(b)
}

func (r WatchRequest) encode(action schema.WatchAction) []byte {
	b := flatbuffers.NewBuilder(0)
	key, end := buildKey(b, r.Span.Key), buildKey(b, r.Span.End)
	schema.WatchRequestStart(b)
	schema.WatchRequestAddStartRevision(b, r.StartRevision)
	schema.WatchRequestAddKey(b, key)
	schema.WatchRequestAddEnd(b, end)
	schema.WatchRequestAddAction(b, action)
	schema.WatchRequestAddPrevKv(b, r.Previous)
	schema.WatchRequestAddNoPuts(b, r.NoPuts)
	schema.WatchRequestAddNoDeletes(b, r.NoDeletes)
	schema.WatchRequestAddProgressNotify(b, r.NotifyProgress)
	return finish(b, schema.WatchRequestEnd(b))
}
