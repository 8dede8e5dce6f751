package flotilla

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// keptBuilderBytesMax is the largest buffer that an idle call keeps.
const keptBuilderBytesMax = 64 << 10

var started = time.Now()

// clock is monotonic and above 0.
func clock() time.Duration { return time.Since(started) + 1 }

// backoff grows with the time already spent: a failover is followed at once, and an outage is not hammered.
func backoff(spent time.Duration) time.Duration {
	return min(max(spent/32, 2*time.Millisecond), 500*time.Millisecond)
}

// attempts is what one call, or one opening of a stream, keeps between its tries.
type attempts struct {
	client *Client
	ctx    context.Context
	began  time.Duration
	// deadline is the client's own, for a context that has none; 0 is none. It needs no timer while the call is on a
	// connection, where the router looks for it.
	deadline time.Duration
	isLogin  bool
	// route and token are what the present attempt went with.
	route *route
	token *string
	// last is why the last attempt failed.
	last error
}

// begin must be paired with end.
func (c *Client) begin(ctx context.Context) attempts {
	a := attempts{client: c, ctx: ctx, began: clock()}
	if _, hasDeadline := ctx.Deadline(); !hasDeadline && c.config.Timeout > 0 {
		a.deadline = a.began + c.config.Timeout
	}
	c.router.demand(&c.router.calls)
	return a
}

func (a *attempts) end() { a.client.router.calls.Add(-1) }

func (a *attempts) expiry() <-chan time.Time {
	if a.deadline <= 0 {
		return nil
	}
	return time.After(a.deadline - clock())
}

// giveUp explains an end that no server gave.
func (a *attempts) giveUp() error {
	err := cmp.Or(context.Cause(a.client.life), a.ctx.Err(), context.DeadlineExceeded)
	if reason := cmp.Or(a.client.router.route.Load().failure, a.last); reason != nil && err == context.DeadlineExceeded {
		return fmt.Errorf("%w: %w", err, reason)
	}
	return err
}

// pause waits until the route has changed, or the alarm has rung.
func (a *attempts) pause(alarm <-chan time.Time) error {
	select {
	case <-a.route.changed:
		return nil
	case <-alarm:
		return nil
	case <-a.expiry():
	case <-a.ctx.Done():
	case <-a.client.life.Done():
	}
	return a.giveUp()
}

// connect gives the connection for the next attempt.
func (a *attempts) connect(to destination) (_ *conn, err error) {
	if a.ctx.Err() != nil || a.last != nil && a.deadline > 0 && a.deadline <= clock() {
		return nil, a.giveUp()
	}
	if a.token = anonymous; !a.isLogin {
		if a.token, err = a.logIn(); err != nil {
			return nil, err
		}
	}
	for {
		a.route = a.client.router.route.Load()
		if conn := a.route.pick(to); conn != nil {
			return conn, nil
		}
		if err := a.pause(nil); err != nil {
			return nil, err
		}
	}
}

// retry waits and returns nil if another attempt may fare better, and otherwise gives the error to end with.
func (a *attempts) retry(conn *conn, failure error) error {
	config, earlier := &a.client.config, a.last
	switch failure := failure.(type) {
	case *connectionError:
	case *ServerError:
		switch failure.Code {
		case ErrTooManyRequests.Code:
		case errNotPrimary.Code, errNotForLearner.Code:
			if config.StayOnMember {
				return failure
			}
			fallthrough
		case ErrNoPrimary.Code, errStopped.Code, errTimedOut.Code, errPrimaryLost.Code, errLinkLost.Code:
			conn.ping()
		// With no token, which is how auth being turned on shows, the user's name is empty.
		case errInvalidToken.Code, errUserNameEmpty.Code:
			if config.User == "" || a.isLogin {
				return failure
			}
			if a.client.login.token.CompareAndSwap(a.token, nil); !errors.Is(earlier, failure) {
				a.last = failure
				return nil
			}
		default:
			return failure
		}
	default:
		return a.explain(failure)
	}
	a.last = failure
	return a.pause(time.After(backoff(clock() - a.began)))
}

func (a *attempts) explain(failure error) error {
	if failure == errAbandoned {
		return a.giveUp()
	}
	return failure
}

var idleCalls = sync.Pool{New: func() any { return &call{done: make(chan struct{}, 1)} }}

func (c *Client) call(ctx context.Context, r request) (answer, error) {
	a := c.begin(ctx)
	defer a.end()
	return a.call(r)
}

func (a *attempts) call(r request) (answer, error) {
	session, effect := a.client.session, r.effect()
	var name once
	if effect == writesOnce && !a.client.config.AtMostOnce {
		name = once{session: session.id, call: session.number()}
		defer session.retire(name.call)
	}
	call := idleCalls.Get().(*call)
	defer call.release()
	plain, isPlain := asPlain(r)
	to := destination{key: keyOf(r), isRead: effect == reads}
	// doubted is the cluster in which an attempt may have been applied.
	var doubted *cluster
	for {
		conn, err := a.connect(to)
		if err == nil && doubted != nil && doubted != conn.cluster {
			err = ErrRestored
		}
		if err != nil {
			return answer{}, doubtIf(doubted != nil, err)
		}
		if name.isRetry = doubted != nil; !name.isRetry {
			name.since = conn.cluster.revision.Load()
		}
		server := conn.info.Load()
		call.attempt = attempt{plain: plain, number: name.call, token: a.token, deadline: a.deadline}
		if !isPlain || a.last != nil || !server.takesInBatch(plain) {
			name.doneBelow = session.doneBelow.Load()
			call.builder.Reset()
			if call.body = finish(&call.builder, buildRequest(&call.builder, r, name)); len(call.body) > server.requestBytesMax {
				return answer{}, doubtIf(doubted != nil, ErrRequestTooLarge)
			}
		}
		if conn.exchange(a.ctx, call); call.err == nil {
			conn.observe(call.result.Header)
			return call.answer, nil
		}
		if effect >= writesOnce && call.mayHaveApplied() {
			if doubted = conn.cluster; name.call == 0 {
				return answer{}, doubtIf(true, a.explain(call.err))
			}
		}
		if err := a.retry(conn, call.err); err != nil {
			return answer{}, doubtIf(doubted != nil, err)
		}
	}
}

// keyOf gives the one key that a request is about, or "".
func keyOf(r request) string {
	var span Span
	switch r := r.(type) {
	case Put:
		return r.Key
	case Add:
		return r.Key
	case Range:
		span = r.Span
	case Delete:
		span = r.Span
	}
	if span.End != "" {
		return ""
	}
	return span.Key
}

func doubtIf(isInDoubt bool, err error) error {
	if isInDoubt && err != nil {
		return fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
	}
	return err
}

func (c *call) mayHaveApplied() bool {
	if refusal, ok := c.err.(*ServerError); ok {
		// The store may have made a change whose result was too large to send.
		return refusal.isOutcomeUnknown || refusal.Is(errResponseTooLarge)
	}
	return c.isSent
}

func (c *call) release() {
	if c.attempt = (attempt{}); cap(c.builder.Bytes) <= keptBuilderBytesMax {
		idleCalls.Put(c)
	}
}
