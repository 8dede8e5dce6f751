package flotilla

import (
	"context"
	"iter"

	flatbuffers "github.com/google/flatbuffers/go"
)

// scanCreditBytes is added when a scan opens, so that the server need not wait between chunks.
const scanCreditBytes = 4 << 20

// Scan reads a range of any size at one revision, in key order and in bounded memory. It resumes after a failover,
// and ends after an error. A custom sort or a revision filter is refused.
func (c *Client) Scan(ctx context.Context, r Range) iter.Seq2[KeyValue, error] {
	return func(yield func(KeyValue, error) bool) {
		s := scan{rest: r, take: func(kv KeyValue) bool { return yield(kv, nil) }}
		if err := s.run(ctx, c); err != nil {
			yield(KeyValue{}, err)
		}
	}
}

type scan struct {
	// rest is the request for all that has not yet been taken.
	rest Range
	take func(KeyValue) (wantsMore bool)
	// cluster is set by the first chunk, as is rest's revision.
	cluster *cluster
}

func (s *scan) run(ctx context.Context, client *Client) error {
	a := client.begin(ctx)
	defer a.end()
	for {
		conn, err := a.connect(destination{isRead: true})
		if err != nil {
			return err
		}
		if s.cluster != nil && s.cluster != conn.cluster {
			return ErrRestored
		}
		if err = s.attempt(&a, conn); err == nil {
			return nil
		}
		if err = a.retry(conn, err); err != nil {
			return err
		}
	}
}

func (s *scan) attempt(a *attempts, conn *conn) error {
	b := flatbuffers.NewBuilder(0)
	_, table := s.rest.build(b)
	stream := conn.openStream(kindRange, finish(b, table), a.token, make(chan struct{}, 1))
	defer stream.close()
	stream.send(kindCredit, numberBody(scanCreditBytes))
	for {
		f, err := stream.await(a)
		if err != nil || f.kind == kindEnd {
			return err
		}
		chunk, err := decode(f.body, decodeResult)
		if err != nil {
			return err
		}
		conn.observe(chunk.Header)
		if s.cluster = conn.cluster; s.rest.Revision <= 0 {
			s.rest.Revision = chunk.Header.Revision
		}
		for _, kv := range chunk.KVs {
			if s.rest.Limit--; !s.take(kv) || s.rest.Limit == 0 || a.ctx.Err() != nil {
				return a.ctx.Err()
			}
		}
		// Only the last chunk has a count. Ending there means that a lost END can't make the scan resume.
		if chunk.Count > 0 {
			return nil
		}
		if len(chunk.KVs) > 0 {
			s.rest.Span.Key = chunk.KVs[len(chunk.KVs)-1].Key + "\x00"
		}
		// The client's own timeout is for each wait, not for the whole.
		if now := clock(); a.deadline > 0 {
			a.began, a.deadline = now, now+a.client.config.Timeout
		}
	}
}
