package main

import (
	"errors"
	"slices"
	"testing"
	"time"
)

type round struct {
	operations []operation
	changes    [][]pair
}

func at(called, done time.Duration, r request, revision int64, reads ...pair) operation {
	answer := response{revision: revision, succeeded: true, reads: reads}
	return operation{called: called, done: done, outcome: answered, request: r, response: answer}
}

var (
	putFirst = request{id: 1, then: []step{{put, 0, 1}}}
	putBoth  = request{id: 2, guards: []guard{{0, 2}}, then: []step{{put, 0, 1}, {put, 1, 2}}}
	first    = pair{0, entry{value: 1, create: 2, mod: 2, version: 1}}
	both     = []pair{{0, entry{2, 2, 3, 2}}, {1, entry{2, 3, 3, 1}}}
)

// goodRound has a put, a transaction, a read that overlaps the transaction and misses it, and the last read.
func goodRound() round {
	return round{
		operations: []operation{
			at(0, 10, putFirst, 2),
			at(20, 30, putBoth, 3),
			at(25, 35, readEverything, 2, first),
			at(50, 60, readEverything, 3, both...),
		},
		changes: [][]pair{{first}, slices.Clone(both)},
	}
}

func TestHistories(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*round)
		want   error
	}{
		"as it is":                     {func(*round) {}, nil},
		"a write in doubt was applied": {func(r *round) { r.operations[1].outcome = inDoubt }, nil},
		"a write in doubt was not": {func(r *round) {
			r.operations = slices.Insert(r.operations, 0, operation{outcome: inDoubt, request: request{id: 9, then: putFirst.then}})
		}, nil},
		"a stale read":                {func(r *round) { r.operations[2].called = 31 }, errIllegal},
		"a read of the future":        {func(r *round) { r.operations[2] = at(12, 15, readEverything, 3, both...) }, errIllegal},
		"half a transaction":          {func(r *round) { r.operations[2] = at(25, 35, readEverything, 3, both[0]) }, errIllegal},
		"a guard that was ignored":    {func(r *round) { r.operations[1].request.guards = []guard{{0, 0}} }, errIllegal},
		"a refused write was applied": {func(r *round) { r.operations[1].outcome = refused }, errIllegal},
		"a watch missed an event":     {func(r *round) { r.changes[1] = both[:1] }, errIllegal},
		"a watch reordered events":    {func(r *round) { slices.Reverse(r.changes[1]) }, errIllegal},
		"a lost write": {func(r *round) {
			r.operations[3], r.changes = at(50, 60, readEverything, 2, first), r.changes[:1]
		}, errIllegal},
		"a write that was applied twice": {func(r *round) {
			again := pair{0, entry{1, 2, 3, 2}}
			r.operations = []operation{r.operations[0], at(50, 60, readEverything, 3, again)}
			r.operations[0].outcome, r.changes[1] = inDoubt, []pair{again}
		}, errIllegal},
	} {
		t.Run(name, func(t *testing.T) {
			r := goodRound()
			test.change(&r)
			if err := newChecker(time.Hour).check(r.operations, r.changes); !errors.Is(err, test.want) {
				t.Fatalf("got %v, want %v", err, test.want)
			}
		})
	}
}

func TestAWriteInDoubtMayBeAppliedInALaterRound(t *testing.T) {
	checker := newChecker(time.Hour)
	doubt := operation{outcome: inDoubt, request: putFirst}
	if err := checker.check([]operation{doubt, at(20, 30, readEverything, 1)}, nil); err != nil {
		t.Fatal(err)
	}
	if err := checker.check([]operation{at(40, 50, readEverything, 2, first)}, [][]pair{{first}}); err != nil {
		t.Fatal(err)
	}
	if err := checker.check([]operation{at(60, 70, readEverything, 1)}, nil); !errors.Is(err, errIllegal) {
		t.Fatalf("a round that forgot the one before gave %v", err)
	}
}

// Before it can reject the last read, Porcupine must try each of the 2^64 subsets of the others.
func TestAnUndecidedCheckFails(t *testing.T) {
	operations := slices.Repeat([]operation{at(0, 10, readEverything, 1)}, 64)
	err := newChecker(time.Millisecond).check(append(operations, at(20, 30, readEverything, 2)), nil)
	if !errors.Is(err, errUndecided) {
		t.Fatalf("got %v", err)
	}
}

func TestAWatchMustShowEachRevisionOnceAndWhole(t *testing.T) {
	change := func(key int, revision int64) pair { return pair{key, entry{mod: revision}} }
	for name, test := range map[string]struct {
		next    []pair
		isValid bool
	}{
		"the next two": {[]pair{change(0, 3), change(1, 3), change(0, 4)}, true},
		"a gap":        {[]pair{change(0, 4)}, false},
		"a split":      {[]pair{change(1, 2)}, false},
		"a step back":  {[]pair{change(0, 3), change(0, 2)}, false},
	} {
		seen := newWatched()
		if err := seen.add([]pair{change(0, 2)}); err != nil {
			t.Fatal(err)
		}
		if err := seen.add(test.next); (err == nil) != test.isValid {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestADamagedValueIsNotItsWrite(t *testing.T) {
	whole := []byte(valueOf(100))
	if parsePair([]byte("key-1"), whole, 2, 2, 1).value != 100 || parsePair([]byte("key-1"), whole[:99], 2, 2, 1).value == 100 {
		t.Fatal("only the whole value may count")
	}
}
