package etcdadapter

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"flotilla.example/flotilla"
)

// leaderWait is how long a watch that requires a leader may be stale: three of etcd's default election timeouts.
const leaderWait = 3 * time.Second

type watchStub struct{ native *flotilla.Client }

func (s watchStub) Watch(ctx context.Context, _ ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	return &watchStream{
		stream: newStream[pb.WatchResponse](ctx), native: s.native, watches: map[int64]openWatch{},
		requiresLeader: slices.Contains(outgoing.Get(rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader),
	}, nil
}

// A watchStream has a native watch for each of clientv3's. Those resume by themselves, so it outlasts failovers.
type watchStream struct {
	stream[pb.WatchResponse]
	native         *flotilla.Client
	requiresLeader bool
	// hasAskedForProgress shows that the program expects responses with no events.
	hasAskedForProgress atomic.Bool

	mutex   sync.Mutex
	nextID  int64
	watches map[int64]openWatch
}

type openWatch struct {
	*flotilla.Watch
	cancel context.CancelFunc
}

// Send never waits, since its caller is also the one that takes the responses.
func (s *watchStream) Send(r *pb.WatchRequest) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	switch r := r.RequestUnion.(type) {
	case *pb.WatchRequest_CreateRequest:
		// clientv3 awaits each creation before the next, so the answers are in order.
		go s.serve(s.nextID, r.CreateRequest)
		s.nextID++
	case *pb.WatchRequest_CancelRequest:
		if watch, ok := s.watches[r.CancelRequest.WatchId]; ok {
			watch.cancel()
		}
	case *pb.WatchRequest_ProgressRequest:
		s.hasAskedForProgress.Store(true)
		for _, watch := range s.watches {
			watch.RequestProgress()
		}
	}
	return nil
}

func (s *watchStream) serve(id int64, r *pb.WatchCreateRequest) {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	leaderless := time.AfterFunc(leaderWait, func() {
		if s.requiresLeader {
			s.fail(rpctypes.ErrGRPCNoLeader)
		}
	})
	defer leaderless.Stop()
	watch, err := s.native.Watch(ctx, flotilla.WatchRequest{
		Span: spanOf(r.Key, r.RangeEnd), StartRevision: r.StartRevision, Previous: r.PrevKv,
		NoPuts:         slices.Contains(r.Filters, pb.WatchCreateRequest_NOPUT),
		NoDeletes:      slices.Contains(r.Filters, pb.WatchCreateRequest_NODELETE),
		NotifyProgress: r.ProgressNotify, NotifyStale: s.requiresLeader,
	})
	if leaderless.Stop(); err != nil {
		s.respond(&pb.WatchResponse{
			Header: &pb.ResponseHeader{}, WatchId: clientv3.InvalidWatchID, Created: true, Canceled: true, CancelReason: err.Error(),
		})
		return
	}
	defer watch.Close()
	s.mutex.Lock()
	s.watches[id] = openWatch{watch, cancel}
	s.mutex.Unlock()
	s.respond(&pb.WatchResponse{Header: headerOf(watch.Created()), WatchId: id, Created: true})

	err = s.follow(ctx, id, watch, r.ProgressNotify, leaderless)
	s.mutex.Lock()
	delete(s.watches, id)
	s.mutex.Unlock()
	last := &pb.WatchResponse{Header: headerOf(watch.Created()), WatchId: id, Canceled: true}
	var compacted *flotilla.CompactedError
	switch {
	case errors.As(err, &compacted):
		last.CompactRevision = compacted.Revision
	case errors.Is(err, flotilla.ErrRestored):
		// "Compacted" is what makes etcd's programs list again.
		last.CompactRevision = s.native.Revision()
	case ctx.Err() == nil:
		last.CancelReason = err.Error()
	}
	s.respond(last)
}

func (s *watchStream) follow(ctx context.Context, id int64, watch *flotilla.Watch, notifiesProgress bool, leaderless *time.Timer) error {
	header := watch.Created()
	for {
		changes, err := watch.Next(ctx)
		if err != nil {
			return err
		}
		// Events show that a stale watch is catching up, so they start the wait anew.
		if changes.Stale {
			leaderless.Reset(leaderWait)
		} else {
			leaderless.Stop()
		}
		if len(changes.Events) > 0 || !changes.Stale && (notifiesProgress || s.hasAskedForProgress.Load()) {
			header.Revision = changes.Revision
			s.respond(&pb.WatchResponse{Header: headerOf(header), WatchId: id, Events: each(changes.Events, eventOf)})
		}
	}
}

func eventOf(event flotilla.Event) *mvccpb.Event {
	converted := &mvccpb.Event{Kv: keyValueOf(event.KV)}
	if event.IsDeletion() {
		converted.Type = mvccpb.DELETE
	}
	if event.Previous != nil {
		converted.PrevKv = keyValueOf(*event.Previous)
	}
	return converted
}
