package compat

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A watchStream keeps what one server has sent for each watch, without regard to how events were grouped.
type watchStream struct {
	stream    pb.Watch_WatchClient
	responses chan *pb.WatchResponse
	logs      map[int64][]string
	// reached is the last revision that each watch has had an event or a progress notice for.
	reached map[int64]int64
}

// watches runs the same watches on both sides of a pair.
type watches struct {
	*generator
	streams [2]*watchStream
	active  []int64
	// latestStart is the highest revision at which a watch starts.
	latestStart int64
}

func newWatches(g *generator) *watches {
	w := &watches{generator: g}
	for index, s := range g.sides {
		stream := must(pb.NewWatchClient(s.connection).Watch(g.contextOf(g.t.Context(), s), grpc.MaxCallRecvMsgSize(math.MaxInt32)))
		responses := make(chan *pb.WatchResponse, 1<<16)
		go func() {
			defer close(responses)
			for response, err := stream.Recv(); err == nil; response, err = stream.Recv() {
				responses <- response
			}
		}()
		w.streams[index] = &watchStream{stream, responses, map[int64][]string{}, map[int64]int64{}}
	}
	return w
}

// await reads until a response is wanted, calling nudge whenever the stream falls silent.
func (w *watches) await(s *watchStream, wanted func(*pb.WatchResponse) bool, nudge func()) *pb.WatchResponse {
	w.t.Helper()
	for deadline := time.After(patience); ; {
		select {
		case response, open := <-s.responses:
			if !open {
				w.t.Fatalf("a watch stream ended after %s", w.history[len(w.history)-1])
			}
			w.record(s, response)
			if wanted(response) {
				return response
			}
		case <-time.After(10 * time.Millisecond):
			nudge()
		case <-deadline:
			w.t.Fatalf("side %d gave no answer to %s", slices.Index(w.streams[:], s), w.history[len(w.history)-1])
		}
	}
}

func isProgress(response *pb.WatchResponse) bool {
	return !response.Created && !response.Canceled && len(response.Events) == 0
}

func (w *watches) record(s *watchStream, response *pb.WatchResponse) {
	id := response.WatchId
	switch {
	case isProgress(response):
		for watch := range s.reached {
			s.reached[watch] = max(s.reached[watch], response.Header.Revision)
		}
	case len(response.Events) > 0:
		if first := response.Events[0].Kv.ModRevision; first <= s.reached[id] {
			w.t.Fatalf("watch %d got revision %d after it had reached %d", id, first, s.reached[id])
		}
		for _, event := range response.Events {
			s.logs[id], s.reached[id] = append(s.logs[id], text(event)), event.Kv.ModRevision
			w.outcomes["an event"]++
		}
	default:
		delete(s.reached, id)
		normalize(nil, response)
		s.logs[id] = append(s.logs[id], text(response))
	}
}

// ask sends a request and returns Flotilla's wanted response. Both are in the logs that settle compares.
func (w *watches) ask(request *pb.WatchRequest, wanted func(*pb.WatchResponse) bool) (response *pb.WatchResponse) {
	w.t.Helper()
	w.note("Watch as %q: %s", w.user, text(request))
	var answers [2]string
	for index, s := range w.streams {
		if request != nil {
			check(w.t, s.stream.Send(request))
		}
		response = w.await(s, wanted, func() {})
		answers[index] = text(response)
	}
	w.agree(answers)
	return response
}

func (w *watches) create(request *pb.WatchCreateRequest) {
	w.t.Helper()
	created := w.ask(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}},
		func(response *pb.WatchResponse) bool { return response.Created })
	switch {
	case created.Canceled:
		w.outcomes[created.CancelReason]++
	case request.StartRevision > 0 && request.StartRevision < w.compacted:
		w.ask(nil, func(response *pb.WatchResponse) bool { return response.CompactRevision != 0 })
		w.outcomes["a compacted watch"]++
		// As the Go client does. Until then etcd answers no progress request.
		w.cancel(created.WatchId)
	default:
		w.active = append(w.active, created.WatchId)
		w.latestStart = max(w.latestStart, request.StartRevision)
	}
}

func (w *watches) cancel(id int64) {
	w.t.Helper()
	w.ask(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}},
		func(response *pb.WatchResponse) bool { return response.Canceled && response.WatchId == id })
}

func (w *watches) createAny() {
	key, end := w.span()
	w.create(&pb.WatchCreateRequest{
		Key: key, RangeEnd: end,
		StartRevision: sometimes(w.generator, 2, w.someRevision()+sometimes[int64](w.generator, 8, 2)),
		WatchId:       sometimes(w.generator, 4, w.Int64N(12)),
		PrevKv:        w.oneIn(2),
		Fragment:      w.oneIn(4),
		Filters:       sometimes(w.generator, 4, []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_FilterType(w.IntN(2))}),
	})
}

func (w *watches) cancelAny() {
	w.settle()
	if len(w.active) > 0 {
		index := w.IntN(len(w.active))
		w.cancel(w.active[index])
		w.active = slices.Delete(w.active, index, index+1)
	}
}

// settle waits until every watch has reached the present, and compares all that they got.
func (w *watches) settle() {
	w.t.Helper()
	if len(w.active) == 0 {
		return
	}
	for w.revision < w.latestStart {
		w.call("KV.Put", &pb.PutRequest{Key: []byte("filler")})
	}
	w.note("a progress request at revision %d", w.revision)
	request := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
	for _, s := range w.streams {
		// A request is dropped while a watch catches up.
		send := func() { check(w.t, s.stream.Send(request)) }
		send()
		w.await(s, func(r *pb.WatchResponse) bool { return isProgress(r) && r.Header.Revision == w.revision }, send)
	}
	ids := slices.AppendSeq(slices.Collect(maps.Keys(w.streams[0].logs)), maps.Keys(w.streams[1].logs))
	for _, id := range ids {
		var logs [2]string
		for index, s := range w.streams {
			logs[index] = fmt.Sprintf("watch %d got\n%s", id, strings.Join(s.logs[id], "\n"))
			delete(s.logs, id)
		}
		w.agree(logs)
	}
}
