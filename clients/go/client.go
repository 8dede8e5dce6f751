// Package flotilla is the Go client of Flotilla's native protocol.
//
// A [Client] batches the calls that goroutines make together, follows the primary through failovers, and retries
// writes so that each applies once. A failed write was not applied, unless its error is [ErrOutcomeUnknown].
package flotilla

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"time"
)

const defaultTimeout = 5 * time.Second

// Config says where a client connects, and as whom. Only Endpoints is required.
type Config struct {
	// Endpoints are members of one cluster, each HOST:PORT, perhaps after http:// or https://. Name them all, so that
	// any may fail.
	Endpoints []string
	// Timeout limits a call whose context has no deadline, retries included. It is 5 s if 0, and none if negative.
	Timeout time.Duration
	// TLS, if set, is used on every connection. Without it an https:// endpoint is checked against the system's roots.
	TLS *tls.Config
	// User and Password log the client in, and again whenever its token expires.
	User, Password string
	// ReadFromFollowers spreads reads and watches over the followers among Endpoints. Reads stay linearizable.
	ReadFromFollowers bool
	// StayOnMember keeps the client on the first member that works, rather than moving it to the primary.
	StayOnMember bool
	// AtMostOnce sends writes unnumbered, so one whose answer is lost is not retried but fails with ErrOutcomeUnknown.
	AtMostOnce bool
}

// A Client is safe for any number of goroutines, and is fastest when they share it. Calls that overlap may apply in
// any order.
type Client struct {
	config  Config
	router  *router
	session *session
	login   *login
	// life ends when the client is closed.
	life context.Context
	stop context.CancelCauseFunc
}

// Connect returns once a member has answered and the client has logged in. The context bounds only that.
func Connect(ctx context.Context, config Config) (*Client, error) {
	endpoints, err := parseEndpoints(config.Endpoints, config.TLS)
	if err != nil {
		return nil, err
	}
	if config.User == "" && config.Password != "" {
		return nil, errors.New("flotilla: a password is given with no user")
	}
	config.Timeout = cmp.Or(config.Timeout, defaultTimeout)
	c := &Client{config: config, session: newSession(), login: newLogin(config.User != "")}
	c.life, c.stop = context.WithCancelCause(context.Background())
	c.router = startRouter(c.life, config, endpoints, c.session)

	attempts := c.begin(ctx)
	_, err = attempts.connect(destination{})
	attempts.end()
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close fails the calls and watches that are under way, and stops renewing leases, which then last until their TTL is
// over.
func (c *Client) Close() {
	c.stop(ErrClosed)
	<-c.router.stopped
}

// Revision is the highest that this client has seen, which covers every write that it has had answered.
func (c *Client) Revision() int64 {
	return c.router.route.Load().cluster.revision.Load()
}
