package flotilla

import (
	"slices"

	"flotilla.example/flotilla/internal/schema"
)

// A Span is one key if End is empty, every key from Key on if End is "\x00", and otherwise Key up to but not
// including End, in byte order.
type Span struct{ Key, End string }

// Key is the span of one key.
func Key(key string) Span { return Span{Key: key} }

// Prefix is the span of every key that starts with prefix.
func Prefix(prefix string) Span {
	for last := len(prefix) - 1; last >= 0; last-- {
		if prefix[last] != 0xff {
			return Span{prefix, prefix[:last] + string([]byte{prefix[last] + 1})}
		}
	}
	return Span{max(prefix, "\x00"), "\x00"}
}

// A LeaseID names a lease. 0 is none.
type LeaseID int64

// A KeyValue is one version of a key. In a deletion's event, only Key and ModRevision are set.
type KeyValue struct {
	Key                         string
	Value                       []byte
	CreateRevision, ModRevision int64
	// Version is 1 when the key is created.
	Version int64
	Lease   LeaseID
}

// A Header says who answered.
type Header struct {
	Cluster, Member uint64
	// Revision is the store's, even for a read of the past.
	Revision int64
	Term     uint64
}

// An Op is an operation on keys, for [Client.Do] or inside a [Txn].
type Op interface {
	request
	isOp()
}

// A SortOrder is the direction in which a Range's keys come.
type SortOrder uint8

// The sort orders.
const (
	Unsorted SortOrder = iota
	Ascend
	Descend
)

// A SortTarget is what a Range's keys are sorted by.
type SortTarget uint8

// The sort targets.
const (
	ByKey SortTarget = iota
	ByVersion
	ByCreateRevision
	ByModRevision
	ByValue
)

// Range reads a span. It is linearizable unless Serializable or MinRevision is set.
type Range struct {
	Span Span
	// Limit is the most keys to return; 0 is no limit.
	Limit int64
	// Revision is the one to read; 0 is the present.
	Revision int64
	// Serializable has the member answer at once from its own state, which may be stale.
	Serializable bool
	// MinRevision has the member answer from its own state once it has reached this revision.
	MinRevision         int64
	KeysOnly, CountOnly bool
	SortOrder           SortOrder
	SortTarget          SortTarget
	// These are inclusive filters; 0 is no filter.
	MinModRevision, MaxModRevision, MinCreateRevision, MaxCreateRevision int64
}

// Put stores a value.
type Put struct {
	Key   string
	Value []byte
	Lease LeaseID
	// Previous asks for the version that is replaced.
	Previous bool
	// KeepValue and KeepLease leave those as they are, in a key that must exist.
	KeepValue, KeepLease bool
}

// Delete removes every key of a span.
type Delete struct {
	Span Span
	// Previous asks for the keys that are removed.
	Previous bool
}

// Add adds to a value that is a signed 64-bit integer in decimal text. A missing key counts as 0.
type Add struct {
	Key   string
	Delta int64
}

// Txn runs Then if every compare holds, and otherwise Else, at one revision.
type Txn struct {
	If         []Compare
	Then, Else []Op
}

// An Operator relates what is stored to a Compare's operand.
type Operator uint8

// The operators.
const (
	Equal Operator = iota
	Greater
	Less
	NotEqual
)

// A Compare holds if it is true of every key in its span.
type Compare struct {
	span     Span
	target   schema.CompareTarget
	operator Operator
	number   int64
	value    []byte
}

// Missing holds if the key does not exist.
func Missing(key string) Compare { return Key(key).Version(Equal, 0) }

// Version compares the keys' versions. That of a missing key is 0.
func (s Span) Version(operator Operator, version int64) Compare {
	return Compare{s, schema.CompareTargetVersion, operator, version, nil}
}

// CreateRevision compares the revisions at which the keys were created.
func (s Span) CreateRevision(operator Operator, revision int64) Compare {
	return Compare{s, schema.CompareTargetCreate, operator, revision, nil}
}

// ModRevision compares the revisions at which the keys were last written.
func (s Span) ModRevision(operator Operator, revision int64) Compare {
	return Compare{s, schema.CompareTargetMod, operator, revision, nil}
}

// Value compares the keys' values. It never holds for a missing key.
func (s Span) Value(operator Operator, value []byte) Compare {
	return Compare{s, schema.CompareTargetValue, operator, 0, value}
}

// Lease compares the keys' leases.
func (s Span) Lease(operator Operator, lease LeaseID) Compare {
	return Compare{s, schema.CompareTargetLease, operator, int64(lease), nil}
}

// A Result answers an Op. Only the fields of that kind of Op are set.
type Result struct {
	// Header's revision is, in a transaction's step, the store's as that step left it.
	Header Header
	// KVs are a Range's keys, or the previous versions that a Put or a Delete asked for.
	KVs []KeyValue
	// Count is the number of keys in a Range's span, whatever the limit and the filters, or that a Delete removed.
	Count int64
	// Sum is the value after an Add.
	Sum int64
	// More says that a Range's limit cut something.
	More bool
	// Succeeded says that a Txn ran Then. Steps has a result for each Op that it ran.
	Succeeded bool
	Steps     []Result
}

func (Range) isOp()  {}
func (Put) isOp()    {}
func (Delete) isOp() {}
func (Add) isOp()    {}
func (Txn) isOp()    {}

func (Range) effect() effect  { return reads }
func (Put) effect() effect    { return writesOnce }
func (Delete) effect() effect { return writesOnce }
func (Add) effect() effect    { return writesOnce }

func (t Txn) effect() effect {
	isWrite := func(op Op) bool { return op.effect() != reads }
	if slices.ContainsFunc(t.Then, isWrite) || slices.ContainsFunc(t.Else, isWrite) {
		return writesOnce
	}
	return reads
}
