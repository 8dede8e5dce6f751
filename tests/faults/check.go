package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

type outcome string

const (
	answered outcome = "answered"
	refused  outcome = "refused" // The store said that it applied nothing.
	inDoubt  outcome = "in doubt"
)

// An operation is a request as its client saw it.
type operation struct {
	client       int
	via          string
	called, done time.Duration
	outcome      outcome
	request      request
	response     response
}

var (
	errIllegal   = errors.New("the history is not strictly serializable, or the watches disagree with it")
	errUndecided = errors.New("the check did not finish")
)

// A checker takes a run in rounds, so that time and memory grow only with the length of a round.
type checker struct {
	state   store
	timeout time.Duration
	// doubts are writes with no answer that no watch has shown. They may still be applied, in any later round.
	doubts map[int64]operation
	// doubtsApplied counts those that were.
	doubtsApplied int
}

func newChecker(timeout time.Duration) *checker {
	return &checker{state: emptyStore, timeout: timeout, doubts: map[int64]operation{}}
}

// check takes a round's operations, which end with an answered readEverything that overlaps no other, and the changes
// of each revision since the last round, up to that read's.
//
// It asks Porcupine for one order of the operations that respects real time, gives every answer, and makes exactly
// those changes. The last read can only follow all of them, so a revision that no request explains fails the check:
// a refused write that was applied, say, or a write that was applied twice.
func (c *checker) check(operations []operation, changes [][]pair) error {
	start, reached := c.state, c.state.revision
	model := porcupine.Model{
		Init: func() any { return start },
		Step: func(state, input, _ any) (bool, any) {
			op := input.(operation)
			next, answer, made := state.(store).execute(op.request)
			index := int(next.revision - start.revision - 1)
			wrote := len(made) > 0
			if wrote && (index >= len(changes) || !slices.Equal(made, changes[index])) {
				return false, nil
			}
			if op.outcome == answered && !answer.equals(op.response) || op.outcome == inDoubt && !wrote {
				return false, nil
			}
			reached = max(reached, next.revision)
			return true, next
		},
	}
	switch porcupine.CheckOperationsTimeout(model, c.effective(operations, changes), c.timeout) {
	case porcupine.Illegal:
		return fmt.Errorf("%w: no order gets past revision %d", errIllegal, reached)
	case porcupine.Unknown:
		return fmt.Errorf("%w in %v", errUndecided, c.timeout)
	}
	var err error
	c.state, err = storeShownBy(operations[len(operations)-1].response)
	return err
}

// effective gives the operations that took effect, each with the time in which it must have.
func (c *checker) effective(operations []operation, changes [][]pair) []porcupine.Operation {
	var history []porcupine.Operation
	include := func(op operation, done time.Duration) {
		history = append(history, porcupine.Operation{Input: op, Call: int64(op.called), Return: int64(done)})
	}
	for _, op := range operations {
		if op.outcome == answered {
			include(op, op.done)
		} else if op.outcome == inDoubt && op.request.mayWrite() {
			c.doubts[op.request.id] = op
		}
	}
	for _, change := range slices.Concat(changes...) {
		if op, found := c.doubts[change.value]; found {
			delete(c.doubts, change.value)
			c.doubtsApplied++
			include(op, math.MaxInt64)
		}
	}
	return history
}
