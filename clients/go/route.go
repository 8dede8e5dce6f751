package flotilla

import (
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
)

const (
	// silence is how long a ping may go unanswered before a search. The server is left only for one that knows better.
	silence = 100 * time.Millisecond
	// touchSilence is how long before watches are told, and silenceMax how long before the connection is closed.
	touchSilence = 500 * time.Millisecond
	silenceMax   = 2 * time.Second
	// connectTimeout is for the name lookup, TCP, TLS and the handshake together.
	connectTimeout = 4 * time.Second
)

var errSilent = errors.New("it does not answer")

// A cluster is told from the one that it was restored from by its address.
type cluster struct {
	id uint64
	// revision is the highest that any of its servers has shown.
	revision atomic.Int64
}

func (c *cluster) observe(revision int64) {
	for seen := c.revision.Load(); seen < revision && !c.revision.CompareAndSwap(seen, revision); {
		seen = c.revision.Load()
	}
}

// A route is the router's choice of connections. It never changes, but is replaced.
type route struct {
	cluster *cluster
	// main takes any request. While it is nil, failure says why.
	main    *conn
	failure error
	// primary is the one that main knows of.
	primary uint64
	// cores has an entry for each core of main's server, which is nil where main must do.
	cores     []*conn
	followers []*conn
	// changed is closed when the route is replaced.
	changed chan struct{}
}

// A destination says which connections suit a request.
type destination struct {
	// key is the one that the request is about, or "".
	key    string
	isRead bool
}

// pick gives nil if the caller must wait for another route.
func (r *route) pick(to destination) *conn {
	var best *conn
	if to.isRead && len(r.followers) > 0 {
		best = r.followers[rand.IntN(len(r.followers))]
	} else if to.key != "" && len(r.cores) > 0 {
		shard := xxh3.HashString(to.key) % uint64(max(r.main.info.Load().shardCount, 1))
		best = r.cores[shard%uint64(len(r.cores))]
	}
	for _, conn := range [...]*conn{best, r.main} {
		if conn != nil && !conn.isRetired.Load() {
			return conn
		}
	}
	return nil
}

func (c *conn) isSilentFor(duration, now time.Duration) bool {
	asked := time.Duration(c.asked.Load())
	return asked != 0 && asked+duration <= now
}

// isWorking is false for a connection that the router has not admitted.
func (c *conn) isWorking(now time.Duration) bool {
	return c.cluster != nil && c.info.Load().primary != 0 && !c.isSilentFor(silence, now)
}

func (c *conn) isPrimary() bool {
	server := c.info.Load()
	return server.primary == server.Member
}

// rank is higher for a better connection. A silent primary keeps its rank, since the others could only forward to it.
func (c *conn) rank(now time.Duration) uint64 {
	switch {
	case c == nil || c.cluster == nil:
		return 0
	case c.isPrimary():
		return 3 + 2*c.info.Load().Term
	case c.isWorking(now):
		return 2 + 2*c.info.Load().Term
	}
	return 1
}

// check pings a connection that has been quiet for an interval, and acts on its silence.
func (c *conn) check(interval, now time.Duration) {
	c.expire(now)
	server := c.info.Load()
	switch {
	case server == nil && c.isSilentFor(connectTimeout, now), server != nil && c.isSilentFor(silenceMax, now):
		c.close(errSilent)
	case server != nil && time.Duration(c.heard.Load())+interval <= now:
		c.ping()
	}
}
