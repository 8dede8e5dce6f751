package etcdadapter

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// A stream is the receiving half of a gRPC stream. clientv3 uses only Send, Recv and CloseSend.
type stream[Response any] struct {
	grpc.ClientStream
	ctx context.Context
	// fail ends the stream with a status.
	fail      context.CancelCauseFunc
	responses chan *Response
}

func newStream[Response any](ctx context.Context) stream[Response] {
	ctx, fail := context.WithCancelCause(ctx)
	return stream[Response]{ctx: ctx, fail: fail, responses: make(chan *Response)}
}

func (s *stream[Response]) Context() context.Context { return s.ctx }
func (s *stream[Response]) CloseSend() error         { return nil }

func (s *stream[Response]) Recv() (*Response, error) {
	select {
	case response := <-s.responses:
		return response, nil
	case <-s.ctx.Done():
		if cause := context.Cause(s.ctx); cause != s.ctx.Err() {
			return nil, cause
		}
		return nil, status.FromContextError(s.ctx.Err()).Err()
	}
}

func (s *stream[Response]) respond(response *Response) {
	select {
	case s.responses <- response:
	case <-s.ctx.Done():
	}
}
