package flotilla

import (
	"context"
	"fmt"
	"time"

	"flotilla.example/flotilla/internal/schema"
)

// LeaseInfo is what the store says of a lease.
type LeaseInfo struct {
	Header                        Header
	ID                            LeaseID
	TTLSeconds, GrantedTTLSeconds int64
	Keys                          []string
}

func (c *Client) leaseInfo(ctx context.Context, r leaseRequest) (LeaseInfo, error) {
	answer, err := c.call(ctx, r)
	if err != nil {
		return LeaseInfo{}, err
	}
	lease, err := decode(answer.reply, decodeLease)
	return lease, doubtIf(r.effect() == writesOnce, err)
}

// Grant makes a lease that the caller must renew; [Client.Lease] makes one that renews itself. With an id of 0 the
// store chooses one.
func (c *Client) Grant(ctx context.Context, id LeaseID, ttlSeconds int64) (LeaseInfo, error) {
	return c.leaseInfo(ctx, leaseRequest{action: schema.LeaseActionGrant, id: id, ttlSeconds: ttlSeconds})
}

// KeepAlive renews a lease once. An unknown lease is ErrLeaseNotFound.
func (c *Client) KeepAlive(ctx context.Context, id LeaseID) (LeaseInfo, error) {
	lease, err := c.leaseInfo(ctx, leaseRequest{action: schema.LeaseActionKeepAlive, id: id})
	if err == nil && lease.TTLSeconds <= 0 {
		err = ErrLeaseNotFound
	}
	return lease, err
}

// TimeToLive gives a TTL of -1 if the lease is unknown.
func (c *Client) TimeToLive(ctx context.Context, id LeaseID, withKeys bool) (LeaseInfo, error) {
	return c.leaseInfo(ctx, leaseRequest{action: schema.LeaseActionTimeToLive, id: id, keys: withKeys})
}

// Revoke ends a lease and deletes its keys.
func (c *Client) Revoke(ctx context.Context, id LeaseID) (Header, error) {
	answer, err := c.call(ctx, leaseRequest{action: schema.LeaseActionRevoke, id: id})
	return answer.result.Header, err
}

// Leases lists every lease.
func (c *Client) Leases(ctx context.Context) ([]LeaseID, Header, error) {
	answer, err := c.call(ctx, leaseRequest{action: schema.LeaseActionList})
	if err != nil {
		return nil, Header{}, err
	}
	ids, err := decode(answer.reply, decodeLeases)
	return ids, answer.result.Header, err
}

// A Lease is renewed in the background after each third of its TTL, until it is revoked or lost.
type Lease struct {
	client *Client
	id     LeaseID
	life   context.Context
	end    context.CancelCauseFunc
}

// A tenure is how long a lease is sure to last, counted from before the request that said so was sent.
type tenure struct {
	since time.Time
	ttl   time.Duration
}

func (t tenure) untilRenewal() time.Duration { return time.Until(t.since.Add(t.ttl / 3)) }

// Lease grants a lease and keeps it alive. The TTL is rounded up to whole seconds. The context bounds only the grant.
func (c *Client) Lease(ctx context.Context, ttl time.Duration) (*Lease, error) {
	if ttl <= 0 {
		return nil, fmt.Errorf("flotilla: a lease's TTL must be positive, not %v", ttl)
	}
	held := tenure{since: time.Now()}
	granted, err := c.Grant(ctx, 0, int64((ttl-1)/time.Second)+1)
	if err != nil {
		return nil, err
	}
	l := &Lease{client: c, id: granted.ID}
	// A slow grant, as across a failover, leaves little of the TTL that can be counted on.
	if held.ttl = time.Duration(granted.TTLSeconds) * time.Second; held.untilRenewal() <= 0 {
		if held, err = l.renew(ctx); err != nil {
			return nil, err
		}
	}
	l.life, l.end = context.WithCancelCause(c.life)
	go func() { l.end(l.renewUntilLost(held)) }()
	return l, nil
}

func (l *Lease) renew(ctx context.Context) (tenure, error) {
	since := time.Now()
	lease, err := l.client.KeepAlive(ctx, l.id)
	return tenure{since, time.Duration(lease.TTLSeconds) * time.Second}, err
}

func (l *Lease) renewUntilLost(held tenure) (err error) {
	for err == nil {
		select {
		case <-time.After(held.untilRenewal()):
		case <-l.life.Done():
		}
		ctx, cancel := context.WithDeadline(l.life, held.since.Add(held.ttl))
		held, err = l.renew(ctx)
		cancel()
	}
	return err
}

// ID is what a Put names to tie its key to the lease.
func (l *Lease) ID() LeaseID { return l.id }

// Context ends once the lease can't be counted on: the store no longer has it, its TTL has passed here with no
// renewal, or it was revoked. context.Cause says which. It is then never renewed again.
func (l *Lease) Context() context.Context { return l.life }

// Revoke ends the lease and deletes its keys. If it fails, the lease expires by itself.
func (l *Lease) Revoke(ctx context.Context) error {
	l.end(ErrClosed)
	_, err := l.client.Revoke(ctx, l.id)
	return err
}
