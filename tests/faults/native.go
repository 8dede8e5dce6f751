package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"flotilla/example/native"
	"flotilla/example/schema"
)

const nativeAttemptsMax = 4

// The codes that say "not applied, try again": too many requests, no primary, and stopping.
var passingRefusals = []uint16{31, 80, 81}

type nativeConnection struct {
	socket net.Conn
	client *native.Client
}

// nativeProtocol serves one client. With a session, it resends a write that is in doubt, to the next node.
type nativeProtocol struct {
	cluster     *cluster
	session     uint64
	revision    int64
	connections [nodeCount]*nativeConnection
}

func newNativeProtocol(cluster *cluster, exactlyOnce bool) *nativeProtocol {
	p := &nativeProtocol{cluster: cluster, revision: emptyStore.revision}
	if exactlyOnce {
		p.session = rand.Uint64() | 1
	}
	return p
}

func (p *nativeProtocol) name() string {
	if p.session != 0 {
		return "native, exactly-once"
	}
	return "native"
}

func (p *nativeProtocol) send(_ context.Context, node int, r request) (response, outcome, error) {
	message, attempts := encodeNative(r), 1
	if p.session != 0 && r.mayWrite() {
		message.Once = &schema.OnceT{Session: p.session, Call: uint64(r.id), DoneBelow: uint64(r.id)}
		attempts = nativeAttemptsMax
	}
	result := refused
	for attempt := range attempts {
		time.Sleep(time.Duration(attempt) * pauseAfterFailure)
		reply, latest, err := p.attempt((node+attempt)%nodeCount, message)
		if err != nil {
			return response{}, inDoubt, err
		} else if latest == answered {
			p.revision = reply.Header.Revision
			return decodeNative(reply), answered, nil
		} else if latest == inDoubt {
			result, message.RetrySince = inDoubt, &p.revision
		}
	}
	return response{}, result, nil
}

func (p *nativeProtocol) attempt(node int, message *schema.RequestT) (*schema.ReplyT, outcome, error) {
	if p.connections[node] == nil {
		if p.connections[node] = dialNative(p.cluster.nodes[node].clientAddress); p.connections[node] == nil {
			return nil, refused, nil
		}
	}
	connection := p.connections[node]
	if err := connection.socket.SetDeadline(time.Now().Add(attemptTimeout)); err != nil {
		return nil, refused, err
	}
	reply, err := connection.client.Call(message)
	failure, isFailure := errors.AsType[*native.Failure](err)
	switch {
	case err == nil:
		return reply, answered, nil
	case !isFailure:
		p.connections[node] = nil
		return nil, inDoubt, connection.socket.Close()
	case failure.OutcomeUnknown:
		return nil, inDoubt, nil
	case slices.Contains(passingRefusals, failure.Code):
		return nil, refused, nil
	}
	return nil, refused, err
}

// dialNative gives nil if the node doesn't answer.
func dialNative(address string) *nativeConnection {
	socket, err := net.DialTimeout("tcp", address, attemptTimeout)
	if err != nil {
		return nil
	}
	if socket.SetDeadline(time.Now().Add(attemptTimeout)) == nil {
		if client, err := native.Greet(socket, rand.Uint64()); err == nil {
			return &nativeConnection{socket, client}
		}
	}
	socket.Close()
	return nil
}

func encodeNative(r request) *schema.RequestT {
	ops := func(steps []step) (ops []*schema.RequestT) {
		for _, step := range steps {
			key, end := step.span()
			switch step.verb {
			case read:
				ops = append(ops, native.RequestOf(schema.RequestBodyRangeRequest, &schema.RangeRequestT{Key: []byte(key), End: []byte(end)}))
			case put:
				ops = append(ops, native.RequestOf(schema.RequestBodyPut, &schema.PutT{Key: []byte(key), Value: []byte(valueOf(r.id))}))
			case remove:
				ops = append(ops, native.RequestOf(schema.RequestBodyDelete, &schema.DeleteT{Key: []byte(key), End: []byte(end)}))
			}
		}
		return ops
	}
	txn := &schema.TxnT{Success: ops(r.then), Failure: ops(r.otherwise)}
	if r.isLone() {
		return txn.Success[0]
	}
	for _, guard := range r.guards {
		compare := &schema.CompareT{Key: []byte(keyName(guard.key)), Target: schema.CompareTargetMod, Number: guard.mod}
		txn.Compare = append(txn.Compare, compare)
	}
	return native.RequestOf(schema.RequestBodyTxn, txn)
}

func decodeNative(reply *schema.ReplyT) response {
	answer := response{revision: reply.Header.Revision, succeeded: true}
	steps := []*schema.ReplyT{reply}
	if txn, ok := reply.Body.Value.(*schema.TxnResultT); ok {
		answer.succeeded, steps = txn.Succeeded, txn.Steps
	}
	for _, step := range steps {
		if found, ok := step.Body.Value.(*schema.RangeResultT); ok {
			for _, kv := range found.Kvs {
				stamp := kv.Stamp
				answer.reads = append(answer.reads, parsePair(kv.Key, kv.Value, stamp.CreateRevision, stamp.ModRevision, stamp.Version))
			}
		}
	}
	return answer
}
