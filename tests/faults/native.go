package main

import (
	"context"
	"errors"
	"slices"

	"flotilla.example/flotilla"
)

// nativeProtocol is the Go client. Without exactlyOnce it has a client that stays on each node. With it, the clients
// follow the primary and resend a write that is in doubt, and all but the first read from followers.
type nativeProtocol struct {
	exactlyOnce bool
	clients     [nodeCount]*flotilla.Client
}

func newNativeProtocol(ctx context.Context, cluster *cluster, exactlyOnce bool) (p nativeProtocol, err error) {
	p.exactlyOnce = exactlyOnce
	for number, node := range cluster.nodes {
		config := flotilla.Config{Endpoints: []string{node.clientAddress}, StayOnMember: true, AtMostOnce: true}
		if exactlyOnce {
			config = flotilla.Config{Endpoints: cluster.endpoints(), ReadFromFollowers: number > 0}
		}
		config.Timeout = recoveryTimeout
		if p.clients[number], err = flotilla.Connect(ctx, config); err != nil {
			break
		}
	}
	return p, err
}

func (p nativeProtocol) name() string {
	if p.exactlyOnce {
		return "native, exactly-once"
	}
	return "native"
}

func (p nativeProtocol) send(ctx context.Context, node int, r request) (response, outcome, error) {
	timeout := attemptTimeout
	if p.exactlyOnce {
		timeout *= 4
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	result, err := p.clients[node].Do(ctx, encodeNative(r))
	switch {
	case err == nil:
		return decodeNative(result, r.isLone()), answered, nil
	case errors.Is(err, flotilla.ErrOutcomeUnknown):
		return response{}, inDoubt, nil
	case ctx.Err() != nil, errors.Is(err, flotilla.ErrNoPrimary):
		return response{}, refused, nil
	}
	return response{}, refused, err
}

func encodeNative(r request) flotilla.Op {
	ops := func(steps []step) (ops []flotilla.Op) {
		for _, step := range steps {
			key, end := step.span()
			switch span := (flotilla.Span{Key: key, End: end}); step.verb {
			case read:
				ops = append(ops, flotilla.Range{Span: span})
			case put:
				ops = append(ops, flotilla.Put{Key: key, Value: []byte(valueOf(r.id))})
			case remove:
				ops = append(ops, flotilla.Delete{Span: span})
			}
		}
		return ops
	}
	txn := flotilla.Txn{Then: ops(r.then), Else: ops(r.otherwise)}
	if r.isLone() {
		return txn.Then[0]
	}
	for _, guard := range r.guards {
		txn.If = append(txn.If, flotilla.Key(keyName(guard.key)).ModRevision(flotilla.Equal, guard.mod))
	}
	return txn
}

func decodeNative(result flotilla.Result, isLone bool) response {
	answer := response{revision: result.Header.Revision, succeeded: result.Succeeded || isLone}
	for _, step := range slices.Concat([]flotilla.Result{result}, result.Steps) {
		for _, kv := range step.KVs {
			answer.reads = append(answer.reads, parsePair([]byte(kv.Key), kv.Value, kv.CreateRevision, kv.ModRevision, kv.Version))
		}
	}
	return answer
}
