package flotilla

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// callCheckInterval is how often connections are looked at while calls wait, and how long one may be quiet before
	// it is pinged. watchCheckInterval is the same while only watches wait.
	callCheckInterval  = 50 * time.Millisecond
	watchCheckInterval = 500 * time.Millisecond
	// advertisedMax is how many of the primary's advertised URLs are tried.
	advertisedMax = 4
	// coreCallsMin is how many calls in flight are worth a connection to each core, of which there are at most coresMax.
	coreCallsMin = 128
	coresMax     = 1024
	// widenInterval is the time between tries to connect to followers and cores.
	widenInterval = time.Second
	// restoreWait is how long no member of a cluster must answer before one that was restored from it is used.
	restoreWait = time.Second
)

// A router chooses the connections. Normally there is one. While it is unfit, others are opened and asked what they
// know, and the best takes over; the old one stays until its last answer, unless it is silent or has no primary.
type router struct {
	config    Config
	endpoints []endpoint
	session   *session
	route     atomic.Pointer[route]
	// calls and watches count those under way. With neither, the router sends nothing and sets no timer.
	calls, watches atomic.Int64
	// isDozing asks the next caller to wake the router.
	isDozing         atomic.Bool
	hasNews, stopped chan struct{}

	// The rest is for the router's goroutine alone.
	cluster *cluster
	// members has at most one connection for each address, and main is one of them.
	members    map[string]*conn
	main       *conn
	cores      []*conn
	retired    []*conn
	advertised []endpoint
	// failures has the last of each address that has not worked since.
	failures map[string]error
	// lastMember is when the cluster last had a connection. searchSince is 0 while main is fit.
	lastMember, searchSince, searchAt, checkedAt, widenAt time.Duration
}

func startRouter(life context.Context, config Config, endpoints []endpoint, session *session) *router {
	r := &router{
		config: config, endpoints: endpoints, session: session,
		hasNews: make(chan struct{}, 1), stopped: make(chan struct{}),
		members: map[string]*conn{}, failures: map[string]error{},
	}
	r.route.Store(&route{changed: make(chan struct{})})
	go r.run(life)
	return r
}

// demand counts one more call or watch.
func (r *router) demand(count *atomic.Int64) {
	if count.Add(1); r.isDozing.Load() && r.isDozing.Swap(false) {
		signal(r.hasNews)
	}
}

func (r *router) run(life context.Context) {
	defer close(r.stopped)
	for hasDozed := false; life.Err() == nil; {
		// The call that ended a doze may be over already, and the next must not have to wake the router again.
		wasWoken := !r.isDozing.Swap(true) && hasDozed
		interval := time.Duration(0)
		if hasDozed = r.calls.Load() == 0 && !wasWoken; !hasDozed {
			r.isDozing.Store(false)
			interval = callCheckInterval
		} else if r.watches.Load() > 0 {
			interval = watchCheckInterval
		}
		var alarm <-chan time.Time
		if next := r.review(interval, clock()); interval > 0 {
			alarm = time.After(next - clock())
		}
		select {
		case <-alarm:
		case <-r.hasNews:
		case <-life.Done():
		}
	}
	for _, conn := range r.connections() {
		conn.close(ErrClosed)
	}
}

func (r *router) connections() []*conn {
	all := slices.AppendSeq(slices.Concat(r.cores, r.retired), maps.Values(r.members))
	return slices.DeleteFunc(all, func(c *conn) bool { return c == nil })
}

// review takes an interval of 0 while nothing waits, and returns when it must next be called.
func (r *router) review(interval, now time.Duration) (next time.Duration) {
	if interval > 0 && r.checkedAt+interval <= now {
		r.checkedAt = now
		for _, conn := range r.connections() {
			conn.check(interval, now)
		}
	}
	r.admit(now)
	r.choose(now)
	switch next = r.checkedAt + interval; {
	case r.isFit(now):
		r.searchSince = 0
		r.narrow(now)
		r.widen(interval > 0, now)
	case interval == 0:
		// The next call starts a search of its own, at full pace.
		r.searchSince = 0
	default:
		r.search(now)
		next = min(next, r.searchAt)
	}
	r.retired = slices.DeleteFunc(r.retired, func(c *conn) bool {
		if c.retire() || !c.isWorking(now) {
			c.close(errLeft)
		}
		return c.failure() != nil
	})
	r.publish(now)
	return next
}

// admit takes in the connections whose handshake is over, and forgets those that have closed.
func (r *router) admit(now time.Duration) {
	for address, conn := range r.members {
		if conn.cluster != nil {
			r.lastMember = now
			conn.setOutOfTouch(conn.info.Load().primary == 0 || conn.isSilentFor(touchSilence, now))
		}
		if server := conn.info.Load(); server != nil && conn.cluster == nil {
			isGone := r.main == nil && r.searchSince != 0 && max(r.lastMember, r.searchSince)+restoreWait <= now
			if r.cluster == nil || isGone && server.origin == r.cluster.id {
				r.cluster, r.lastMember = &cluster{id: server.Cluster}, now
			}
			if r.join(conn) {
				delete(r.failures, address)
			}
		}
		if failure := conn.failure(); failure != nil {
			delete(r.members, address)
			r.failures[address] = failure
			if conn == r.main {
				r.setMain(nil)
				r.searchSince = 0
			}
		}
	}
	for core, conn := range r.cores {
		if conn != nil && conn.cluster == nil && conn.info.Load() != nil {
			// Behind a load balancer, the same address may lead to another member.
			if r.join(conn) && conn.info.Load().Member != r.main.info.Load().Member {
				conn.close(errLeft)
			}
		}
		if conn != nil && conn.failure() != nil {
			r.cores[core] = nil
		}
	}
}

func (r *router) join(conn *conn) bool {
	server := conn.info.Load()
	if server.Cluster != r.cluster.id {
		conn.close(fmt.Errorf("it is in cluster %x, not %x", server.Cluster, r.cluster.id))
		return false
	}
	conn.cluster = r.cluster
	r.cluster.observe(server.Revision)
	return true
}

func (r *router) isFit(now time.Duration) bool {
	return r.main != nil && r.main.isWorking(now) && (r.main.isPrimary() || r.config.StayOnMember)
}

func (r *router) choose(now time.Duration) {
	if r.isFit(now) {
		return
	}
	best := r.main
	for _, conn := range r.members {
		if conn.cluster == r.cluster && !conn.isSilentFor(silence, now) && conn.rank(now) > best.rank(now) {
			best = conn
		}
	}
	if best != r.main {
		if r.main != nil {
			r.leave(r.main)
		}
		r.setMain(best)
	}
}

func (r *router) setMain(main *conn) {
	for _, conn := range r.cores {
		if conn != nil {
			r.retired = append(r.retired, conn)
		}
	}
	r.main, r.cores, r.widenAt = main, nil, 0
}

func (r *router) leave(member *conn) {
	delete(r.members, member.endpoint.address)
	r.retired = append(r.retired, member)
}

func (r *router) search(now time.Duration) {
	if r.searchSince == 0 {
		r.searchSince, r.searchAt = now, now
	}
	for _, conn := range r.members {
		if conn.cluster != nil && len(conn.info.Load().primaryURLs) > 0 && !r.config.StayOnMember {
			r.advertised = parseAdvertised(conn.info.Load().primaryURLs, conn.endpoint.tls)
		}
	}
	if r.searchAt <= now {
		r.searchAt = now + backoff(now-r.searchSince)
		for _, conn := range r.members {
			conn.ping()
		}
		r.dial(slices.Concat(r.endpoints, r.advertised))
	}
}

// parseAdvertised takes the TLS of the connection that named the URLs, so that none leads from TLS into the clear.
func parseAdvertised(urls []string, config *tls.Config) (endpoints []endpoint) {
	for _, url := range urls {
		if endpoint, err := parseEndpoint(url, config); err == nil {
			endpoints = append(endpoints, endpoint)
		}
	}
	return endpoints
}

func (r *router) dial(endpoints []endpoint) {
	for _, endpoint := range endpoints {
		if r.members[endpoint.address] == nil {
			r.members[endpoint.address] = r.open(endpoint, nil)
		}
	}
}

func (r *router) isFollower(conn *conn, now time.Duration) bool {
	return r.config.ReadFromFollowers && conn.isWorking(now) && !conn.isPrimary()
}

// narrow leaves the members that a search opened and that are of no more use.
func (r *router) narrow(now time.Duration) {
	for _, conn := range r.members {
		isAwaited := r.config.ReadFromFollowers && conn.cluster == nil
		if conn != r.main && !isAwaited && !r.isFollower(conn, now) {
			r.leave(conn)
		}
	}
}

// widen connects to the followers, and under load to the other cores of main's server.
func (r *router) widen(isInUse bool, now time.Duration) {
	server := r.main.info.Load()
	needsCores := r.calls.Load() >= coreCallsMin && server.coreCount > 1 && server.coreCount <= coresMax
	if needsCores && r.cores == nil {
		r.cores, r.widenAt = make([]*conn, server.coreCount), now
	}
	if !isInUse || now < r.widenAt {
		return
	}
	r.widenAt = now + widenInterval
	if r.config.ReadFromFollowers {
		r.dial(r.endpoints)
	}
	for core := range min(uint32(len(r.cores)), server.shardCount) {
		if needsCores && r.cores[core] == nil && core != server.core {
			r.cores[core] = r.open(r.main.endpoint, numberBody(core))
		}
	}
}

func (r *router) publish(now time.Duration) {
	old, next := r.route.Load(), &route{cluster: r.cluster, main: r.main, changed: make(chan struct{})}
	if r.main != nil {
		next.primary = r.main.info.Load().primary
	}
	for _, conn := range r.cores {
		if conn != nil && conn.cluster == nil {
			conn = nil
		}
		next.cores = append(next.cores, conn)
	}
	var failures []error
	for _, endpoint := range r.endpoints {
		if conn := r.members[endpoint.address]; conn != nil && r.main != nil && r.isFollower(conn, now) {
			next.followers = append(next.followers, conn)
		}
		failures = append(failures, r.failures[endpoint.address])
	}
	if r.main == nil && cmp.Or(failures...) != nil {
		next.failure = fmt.Errorf("cannot reach %w", errors.Join(failures...))
	}
	if old.main == next.main && old.primary == next.primary && slices.Equal(old.cores, next.cores) &&
		slices.Equal(old.followers, next.followers) {
		// Another failure is no reason to wake those who wait.
		next.changed = old.changed
		r.route.Store(next)
		return
	}
	r.route.Store(next)
	close(old.changed)
}
