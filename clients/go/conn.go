package flotilla

import (
	"bufio"
	"context"
	"errors"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// unwrittenBytesMax is the size of a write past which calls stay queued, where a deadline means "not applied".
	unwrittenBytesMax = 256 << 10
	readBufferBytes   = 128 << 10
)

var (
	// errAbandoned ends an attempt whose caller's context or deadline is over.
	errAbandoned = errors.New("abandoned")
	errLeft      = errors.New("the client has moved to another member")
)

// An answer has the body of a REPLY and its header, or with no such body the whole result.
type answer struct {
	result Result
	reply  []byte
}

// An attempt belongs to the connection, under its mutex, for as long as that lists the call.
type attempt struct {
	// body is that of a REQUEST frame. Without one the call goes in a batch, as plain and number.
	body     []byte
	plain    plainCall
	number   uint64
	token    *string
	deadline time.Duration

	isSent bool
	answer
	err error
}

type call struct {
	attempt
	done    chan struct{}
	builder builder
}

// A conn is one connection. A goroutine reads it, and another writes all that has gathered since its last write.
type conn struct {
	endpoint endpoint
	router   *router
	// cluster is set by the router before any caller sees the connection.
	cluster *cluster
	// info is nil until the handshake is over.
	info atomic.Pointer[info]
	// heard is when a byte last came. asked is since when an answer has been due with none heard, or 0.
	heard, asked atomic.Int64
	// isRetired says that it takes no more calls or streams.
	isRetired    atomic.Bool
	isOutOfTouch atomic.Bool
	hasOutput    chan struct{}
	hangUp       context.CancelFunc

	mutex sync.Mutex
	// err is set once it is closed.
	err     *connectionError
	lastID  uint64
	calls   map[uint64]*call
	streams map[uint64]*stream
	// queued has the ids of the calls that are not yet in unwritten. One that calls no longer lists is void.
	queued     []uint64
	unwritten  []byte
	batch      batch
	token      *string
	awaitsInfo bool
}

func signal(channel chan struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}

// exchange makes one attempt, and leaves its outcome in the call.
func (c *conn) exchange(ctx context.Context, call *call) {
	c.mutex.Lock()
	if c.isRetired.Load() {
		c.mutex.Unlock()
		call.err = &connectionError{c.endpoint, errLeft}
		return
	}
	c.lastID++
	id := c.lastID
	c.calls[id], c.queued = call, append(c.queued, id)
	isFirst := len(c.queued) == 1
	c.mutex.Unlock()
	if isFirst {
		signal(c.hasOutput)
	}
	if cancelled := ctx.Done(); cancelled != nil {
		select {
		case <-call.done:
			return
		case <-cancelled:
			c.mutex.Lock()
			c.finish(id, answer{}, errAbandoned)
			c.mutex.Unlock()
		}
	}
	<-call.done
}

// finish needs the mutex. It does nothing for a call that has ended.
func (c *conn) finish(id uint64, answer answer, err error) {
	if call := c.calls[id]; call != nil {
		delete(c.calls, id)
		if len(answer.result.KVs) > 0 {
			answer.result.KVs[0].Key = call.plain.key
		}
		call.answer, call.err = answer, err
		call.done <- struct{}{}
	}
}

// observe takes the header of an answer. A higher term may mean another primary.
func (c *conn) observe(header Header) {
	c.cluster.observe(header.Revision)
	if header.Term > c.info.Load().Term {
		c.ping()
	}
}

// send needs the mutex.
func (c *conn) send(f frame) {
	c.unwritten = f.appendTo(c.unwritten)
	signal(c.hasOutput)
}

// useToken needs the mutex.
func (c *conn) useToken(token *string) {
	if token != c.token {
		c.token = token
		c.unwritten = frame{kindToken, 0, []byte(*token)}.appendTo(c.batch.flush(c.unwritten, c.router.session))
	}
}

func (c *conn) ping() {
	c.asked.CompareAndSwap(0, int64(clock()))
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.awaitsInfo {
		c.awaitsInfo = true
		c.send(frame{kind: kindPing})
	}
}

// takeOutput swaps the bytes to be written for an empty buffer.
func (c *conn) takeOutput(empty []byte) []byte {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	server, taken := c.info.Load(), 0
	for ; taken < len(c.queued) && len(c.unwritten) < unwrittenBytesMax; taken++ {
		id := c.queued[taken]
		call := c.calls[id]
		if call == nil {
			continue
		}
		c.useToken(call.token)
		if call.isSent = true; call.body != nil {
			c.unwritten = frame{kindRequest, id, call.body}.appendTo(c.unwritten)
			continue
		}
		if !c.batch.hasRoom(call.plain, server) {
			c.unwritten = c.batch.flush(c.unwritten, c.router.session)
		}
		c.batch.add(id, call.plain, call.number)
	}
	if c.queued = append(c.queued[:0], c.queued[taken:]...); len(c.queued) > 0 {
		signal(c.hasOutput)
	}
	output := c.batch.flush(c.unwritten, c.router.session)
	c.unwritten = empty
	return output
}

func (c *conn) write(ctx context.Context, socket net.Conn) {
	var output []byte
	for {
		select {
		case <-c.hasOutput:
		case <-ctx.Done():
			return
		}
		// The scheduler runs this goroutine straight after the one that woke it. Other callers that are ready to run
		// should get their calls into this write.
		if c.router.calls.Load() > 1 {
			runtime.Gosched()
		}
		if output = c.takeOutput(output[:0]); len(output) == 0 {
			continue
		}
		if _, err := socket.Write(output); err != nil {
			c.close(err)
			return
		}
	}
}

// read returns when the connection has failed.
func (c *conn) read(reader *bufio.Reader) error {
	for {
		f, err := readFrame(reader)
		if err == nil {
			err = c.receive(f)
		}
		if err != nil {
			return err
		}
	}
}

func (c *conn) receive(f frame) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	var err error
	switch stream := c.streams[f.id]; {
	case f.kind == kindInfo:
		var server *info
		if server, err = decode(f.body, decodeInfo); err == nil {
			c.awaitsInfo = false
			if old := c.info.Swap(server); old.primary != server.primary || old.Term != server.Term {
				signal(c.router.hasNews)
			}
		}
	case f.kind == kindResults:
		_, err = decode(f.body, c.receiveResults)
	case stream != nil:
		stream.frames = append(stream.frames, f)
		signal(stream.hasNews)
	case f.kind == kindFailure && f.id == 0:
		err = failureOf(f)
	case f.kind == kindFailure:
		c.finish(f.id, answer{}, failureOf(f))
	case f.kind == kindReply:
		var header Header
		if header, err = decode(f.body, decodeReplyHeader); err == nil {
			c.finish(f.id, answer{Result{Header: header}, f.body}, nil)
		}
	}
	return err
}

func (c *conn) receiveResults(body []byte) struct{} {
	for id, result := range results(body) {
		c.finish(id, answer{result: result}, nil)
	}
	return struct{}{}
}

// expire ends the calls that are past the client's own deadline.
func (c *conn) expire(now time.Duration) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for id, call := range c.calls {
		if call.deadline > 0 && call.deadline <= now {
			c.finish(id, answer{}, errAbandoned)
		}
	}
}

// retire moves the streams elsewhere, and reports whether the calls that were sent are all answered.
func (c *conn) retire() (isIdle bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.isRetired.Store(true)
	for _, stream := range c.streams {
		stream.end(&connectionError{c.endpoint, errLeft})
	}
	return len(c.calls) == 0
}

// close keeps its first cause.
func (c *conn) close(cause error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.err != nil {
		return
	}
	c.err = &connectionError{c.endpoint, cause}
	c.isRetired.Store(true)
	c.hangUp()
	for id := range c.calls {
		c.finish(id, answer{}, c.err)
	}
	for _, stream := range c.streams {
		stream.end(c.err)
	}
	signal(c.router.hasNews)
}

func (c *conn) failure() *connectionError {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.err
}
