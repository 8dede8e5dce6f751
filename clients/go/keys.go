package flotilla

import (
	"context"
	"time"
)

// Do runs an operation with all its options.
func (c *Client) Do(ctx context.Context, op Op) (Result, error) { return c.do(ctx, op) }

func (c *Client) do(ctx context.Context, op request) (Result, error) {
	answer, err := c.call(ctx, op)
	if err != nil || answer.reply == nil {
		return answer.result, err
	}
	result, err := decode(answer.reply, decodeResult)
	return result, doubtIf(op.effect() != reads, err)
}

// Put stores a value, and returns the revision of the write.
func (c *Client) Put(ctx context.Context, key string, value []byte) (revision int64, err error) {
	result, err := c.Do(ctx, Put{Key: key, Value: value})
	return result.Header.Revision, err
}

// Get is a linearizable read. It returns nil if the key is missing.
func (c *Client) Get(ctx context.Context, key string) (*KeyValue, error) {
	return first(c.Do(ctx, Range{Span: Key(key)}))
}

// GetLocal is a read with no quorum round that is at least as new as all that this client has written or read. It may
// miss other clients' writes.
func (c *Client) GetLocal(ctx context.Context, key string) (*KeyValue, error) {
	return first(c.Do(ctx, Range{Span: Key(key), MinRevision: max(c.Revision(), 1)}))
}

// List returns every key of a span in one reply. [Client.Scan] suits large spans.
func (c *Client) List(ctx context.Context, span Span) ([]KeyValue, error) {
	result, err := c.Do(ctx, Range{Span: span})
	return result.KVs, err
}

// Delete returns the number of keys that it removed.
func (c *Client) Delete(ctx context.Context, span Span) (int64, error) {
	result, err := c.Do(ctx, Delete{Span: span})
	return result.Count, err
}

// Add adds to a decimal integer, which is 0 if the key is missing, and returns the sum.
func (c *Client) Add(ctx context.Context, key string, delta int64) (int64, error) {
	result, err := c.Do(ctx, Add{Key: key, Delta: delta})
	return result.Sum, err
}

// PutWithTTL stores a value whose key goes after the TTL, which is 100 ms or more. It ties the key to a new lease.
func (c *Client) PutWithTTL(ctx context.Context, key string, value []byte, ttl time.Duration) (revision int64, err error) {
	result, err := c.do(ctx, expiring{Put{Key: key, Value: value}, ttl})
	return result.Header.Revision, err
}

// AddWithTTL is Add, and gives the TTL to a key that has no lease yet: so a counter goes that long after its first add.
func (c *Client) AddWithTTL(ctx context.Context, key string, delta int64, ttl time.Duration) (int64, error) {
	result, err := c.do(ctx, expiring{Add{Key: key, Delta: delta}, ttl})
	return result.Sum, err
}

// Take deletes the first key of a span and returns it, in one step. It returns nil if the span is empty.
func (c *Client) Take(ctx context.Context, span Span) (*KeyValue, error) {
	return first(c.do(ctx, take(span)))
}

// Compact discards history below a revision. With physical, it returns once the member has given the memory back.
func (c *Client) Compact(ctx context.Context, revision int64, physical bool) (Header, error) {
	answer, err := c.call(ctx, compaction{revision, physical})
	return answer.result.Header, err
}

func first(result Result, err error) (*KeyValue, error) {
	if len(result.KVs) == 0 {
		return nil, err
	}
	return &result.KVs[0], nil
}
