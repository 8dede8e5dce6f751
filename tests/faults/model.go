package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// The keys are few, so that requests collide, and they fall on all four shards.
const (
	keyCount  = 8
	keyPrefix = "key-"
)

func keyName(key int) string { return keyPrefix + strconv.Itoa(key) }

// An entry is one key's state, and is zero for a missing key. Its value is the id of the request that wrote it.
type entry struct{ value, create, mod, version int64 }

// A pair is a key that was read, or a change to one. A deletion has only mod.
type pair struct {
	key int
	entry
}

// parsePair turns what the test never wrote into a pair that no state of the model holds.
func parsePair(key, value []byte, create, mod, version int64) pair {
	number, err := strconv.Atoi(strings.TrimPrefix(string(key), keyPrefix))
	if err != nil || number < 0 || number >= keyCount {
		number = -1
	}
	digits, _, _ := strings.Cut(string(value), " ")
	id, _ := strconv.ParseInt(digits, 10, 64)
	if version > 0 && string(value) != valueOf(id) {
		id = -1
	}
	return pair{number, entry{id, create, mod, version}}
}

// valueOf pads a few values, so that a long run's logs grow enough for checkpoints and snapshots.
func valueOf(id int64) string {
	if id%100 == 0 {
		return strconv.FormatInt(id, 10) + strings.Repeat(" ", 64<<10)
	}
	return strconv.FormatInt(id, 10)
}

type verb string

const (
	read   verb = "read"
	put    verb = "put"
	remove verb = "remove"
)

// A step acts on the keys from first up to but not including end. A put has one key.
type step struct {
	verb       verb
	first, end int
}

// span spells the keys as both protocols do.
func (s step) span() (key, end string) {
	if s.end == s.first+1 {
		return keyName(s.first), ""
	}
	return keyName(s.first), keyName(s.end)
}

// A guard holds if the key was last written at this revision, or is missing and the revision is 0.
type guard struct {
	key int
	mod int64
}

// A request is a transaction, or one step alone. A branch that changes anything also puts the request's id, so the
// watch history tells whether a request with no answer was applied.
type request struct {
	id              int64
	guards          []guard
	then, otherwise []step
}

func (r request) isLone() bool { return len(r.guards) == 0 && len(r.then) == 1 }

func (r request) mayWrite() bool {
	return slices.ContainsFunc(slices.Concat(r.then, r.otherwise), func(s step) bool { return s.verb != read })
}

type response struct {
	revision  int64
	succeeded bool
	reads     []pair
}

func (r response) equals(other response) bool {
	return r.revision == other.revision && r.succeeded == other.succeeded && slices.Equal(r.reads, other.reads)
}

// A store is the sequential specification: what one map with one revision counter would do.
type store struct {
	revision int64
	entries  [keyCount]entry
}

var emptyStore = store{revision: 1}

var readEverything = request{then: []step{{read, 0, keyCount}}}

// storeShownBy takes an answer to readEverything.
func storeShownBy(answer response) (store, error) {
	shown := store{revision: answer.revision}
	for _, found := range answer.reads {
		if found.key < 0 {
			return shown, fmt.Errorf("the store holds a key that was never written: %+v", found)
		}
		shown.entries[found.key] = found.entry
	}
	return shown, nil
}

// execute gives the next state, the answer, and the changes in the order that a watch shows them.
func (s store) execute(r request) (store, response, []pair) {
	answer := response{succeeded: !slices.ContainsFunc(r.guards, func(g guard) bool { return s.entries[g.key].mod != g.mod })}
	steps := r.then
	if !answer.succeeded {
		steps = r.otherwise
	}
	var changes []pair
	next := s.revision + 1
	for _, step := range steps {
		for key := step.first; key < step.end; key++ {
			held := &s.entries[key]
			switch exists := held.version > 0; {
			case step.verb == put:
				if !exists {
					held.create = next
				}
				held.value, held.mod, held.version = r.id, next, held.version+1
				changes = append(changes, pair{key, *held})
			case step.verb == remove && exists:
				*held = entry{}
				changes = append(changes, pair{key, entry{mod: next}})
			case step.verb == read && exists:
				answer.reads = append(answer.reads, pair{key, *held})
			}
		}
	}
	if len(changes) > 0 {
		s.revision = next
	}
	answer.revision = s.revision
	return s, answer, changes
}
