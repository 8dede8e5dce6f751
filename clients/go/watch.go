package flotilla

import (
	"context"
	"errors"
	"sync/atomic"

	"flotilla.example/flotilla/internal/schema"
)

// A WatchRequest says what a watch delivers.
type WatchRequest struct {
	Span Span
	// StartRevision is inclusive; 0 is the next revision.
	StartRevision int64
	// Previous asks for the version that each event replaced.
	Previous          bool
	NoPuts, NoDeletes bool
	// NotifyProgress asks for a notice at the server's interval while there are no events.
	NotifyProgress bool
	// NotifyStale asks for a notice when the watch loses touch, and another when it has caught up again.
	NotifyStale bool
}

// An Event is a put or a deletion of one key.
type Event struct {
	KV       KeyValue
	Previous *KeyValue
}

// IsDeletion is false for a put.
func (e Event) IsDeletion() bool { return e.KV.Version == 0 }

// Changes are whole revisions of a watch's events, in order. With no events, it is a notice.
type Changes struct {
	// Revision is the one up to which every event has now been delivered.
	Revision int64
	Events   []Event
	// Stale says, with NotifyStale, that the watch has lost touch with the cluster or has yet to catch up.
	Stale bool
}

// A Watch delivers every change to a span, once and in order, across lost connections and failovers. It waits out an
// outage of any length. Only RequestProgress may be called while another of its methods runs.
type Watch struct {
	client *Client
	// request is for all that has not yet been delivered.
	request WatchRequest
	created Header
	cluster *cluster
	// stream is nil while the watch must resume.
	stream  *stream
	hasNews chan struct{}
	// partial has the events of responses that were fragments.
	partial []Event
	// wantsProgress is a request that is yet to be sent, and awaitsProgress one that is yet to be answered.
	wantsProgress  atomic.Bool
	awaitsProgress bool
	// isCatchingUp says that a stale watch has been in touch since it resumed. startsAbove says that it resumed above
	// the store's revision, so it is current, and gets no progress notice to show it.
	isStale, isCatchingUp, startsAbove bool
	err                                error
}

// Watch returns once the watch is in place. The context bounds only that; Close ends the watch.
func (c *Client) Watch(ctx context.Context, request WatchRequest) (*Watch, error) {
	return c.watch(ctx, request, nil)
}

// watch fails with ErrRestored if a cluster is given and is no longer the one in use.
func (c *Client) watch(ctx context.Context, request WatchRequest, cluster *cluster) (*Watch, error) {
	w := &Watch{client: c, request: request, cluster: cluster, hasNews: make(chan struct{}, 1)}
	a := c.begin(ctx)
	defer a.end()
	created, err := w.open(&a)
	if err != nil {
		return nil, err
	}
	w.created = created
	c.router.demand(&c.router.watches)
	return w, nil
}

// Created says which member first took the watch, and at which revision of the store.
func (w *Watch) Created() Header { return w.created }

// RequestProgress has Next deliver a notice that follows every event up to the store's present revision. As in
// etcd, none comes while the watch starts, or has resumed, above that.
func (w *Watch) RequestProgress() {
	w.wantsProgress.Store(true)
	signal(w.hasNews)
}

// Close ends the watch.
func (w *Watch) Close() { w.end(ErrClosed) }

func (w *Watch) end(err error) {
	if w.err == nil {
		w.err = err
		w.detach()
		w.client.router.watches.Add(-1)
	}
}

func (w *Watch) detach() {
	if w.stream != nil {
		w.stream.close()
	}
	w.stream, w.partial, w.isCatchingUp = nil, nil, false
}

func (w *Watch) open(a *attempts) (Header, error) {
	for {
		conn, err := a.connect(destination{isRead: true})
		if err != nil {
			return Header{}, err
		}
		if w.cluster != nil && w.cluster != conn.cluster {
			return Header{}, ErrRestored
		}
		// Notices move a quiet watch's place, so that a compaction doesn't overtake it.
		request := w.request
		request.NotifyProgress = true
		w.stream = conn.openStream(kindWatch, request.encode(schema.WatchActionCreate), a.token, w.hasNews)
		created, err := asWatchResponse(w.stream.await(a))
		if err == nil {
			if w.cluster = conn.cluster; w.request.StartRevision == 0 {
				w.request.StartRevision = created.revision + 1
			}
			w.isCatchingUp, w.startsAbove = w.isStale, w.request.StartRevision > created.revision
			if w.awaitsProgress || w.isStale {
				w.wantsProgress.Store(true)
			}
			header := conn.info.Load().Header
			header.Revision = created.revision
			return header, nil
		}
		w.detach()
		if err = a.retry(conn, err); err != nil {
			return Header{}, err
		}
	}
}

// asWatchResponse gives a notice that ends the watch as an error.
func asWatchResponse(f frame, err error) (watchResponse, error) {
	if err != nil {
		return watchResponse{}, err
	}
	response, err := decode(f.body, decodeWatchResponse)
	switch response.notice {
	case schema.WatchNoticeRefused:
		err = refusalOf(response.refusal)
	case schema.WatchNoticeCanceled:
		err = errStopped
	case schema.WatchNoticeCompacted:
		err = &CompactedError{response.compactRevision}
	}
	return response, err
}

// Next waits for changes. An error of the context loses none, and Next may be called again. Any other error, such as
// a [CompactedError] or [ErrRestored], has ended the watch.
func (w *Watch) Next(ctx context.Context) (Changes, error) {
	for w.err == nil {
		if err := ctx.Err(); err != nil {
			return Changes{}, err
		}
		changes, isWanted, err := w.step(ctx)
		if isWanted {
			changes.Revision, changes.Stale = w.request.StartRevision-1, w.isStale
			return changes, nil
		}
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return Changes{}, err
		} else if err != nil {
			w.end(err)
		}
	}
	return Changes{}, w.err
}

func (w *Watch) step(ctx context.Context) (changes Changes, isWanted bool, err error) {
	if w.stream == nil || w.stream.conn.isOutOfTouch.Load() {
		if w.isCatchingUp = false; w.request.NotifyStale && !w.isStale {
			w.isStale = true
			return changes, true, nil
		}
	} else if w.isStale && !w.isCatchingUp {
		w.detach()
	} else if w.isStale && w.startsAbove {
		w.isStale = false
		return changes, true, nil
	}
	if w.stream == nil {
		a := w.client.begin(ctx)
		defer a.end()
		a.deadline = 0
		_, err = w.open(&a)
		return changes, false, err
	}
	if w.wantsProgress.Swap(false) {
		w.awaitsProgress = true
		w.stream.send(kindWatch, WatchRequest{}.encode(schema.WatchActionProgress))
	}
	f, err := w.stream.take()
	if f.kind == 0 && err == nil {
		select {
		case <-w.hasNews:
			return changes, false, nil
		case <-ctx.Done():
			return changes, false, ctx.Err()
		}
	}
	response, err := asWatchResponse(f, err)
	switch err.(type) {
	case nil:
		changes.Events, isWanted = w.accept(response)
	case *connectionError, *ServerError:
		// If the refusal is for good, the next opening gets it too.
		w.detach()
		err = nil
	}
	return changes, isWanted, err
}

func (w *Watch) accept(response watchResponse) (events []Event, isWanted bool) {
	if response.notice == schema.WatchNoticeProgress {
		w.request.StartRevision = max(w.request.StartRevision, response.revision+1)
		if response.isRequested {
			w.awaitsProgress, w.isStale, w.isCatchingUp = false, w.isStale && !w.isCatchingUp, false
		}
		return nil, response.isRequested || w.request.NotifyProgress
	}
	if events = response.events; w.partial != nil {
		events, w.partial = append(w.partial, events...), nil
	}
	if response.isFragment || len(events) == 0 {
		w.partial = events
		return nil, false
	}
	w.request.StartRevision = events[len(events)-1].KV.ModRevision + 1
	w.cluster.observe(w.request.StartRevision - 1)
	return events, true
}
