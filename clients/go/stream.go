package flotilla

// creditBatchBytes is the least credit that goes back at once. It is below what a stream opens with, so none starves.
const creditBatchBytes = 64 << 10

// A stream holds a watch's or a scan's frames until they are taken. The credit that it gives bounds them.
type stream struct {
	conn    *conn
	id      uint64
	hasNews chan struct{}
	// frames and err are under the connection's mutex.
	frames    []frame
	err       error
	owedBytes int
}

func (c *conn) openStream(kind frameKind, body []byte, token *string, hasNews chan struct{}) *stream {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.lastID++
	s := &stream{conn: c, id: c.lastID, hasNews: hasNews}
	if c.isRetired.Load() {
		s.err = &connectionError{c.endpoint, errLeft}
		return s
	}
	c.streams[s.id] = s
	c.useToken(token)
	c.send(frame{kind, s.id, body})
	return s
}

func (s *stream) send(kind frameKind, body []byte) {
	s.conn.mutex.Lock()
	defer s.conn.mutex.Unlock()
	if s.err == nil {
		s.conn.send(frame{kind, s.id, body})
	}
}

// end needs the mutex.
func (s *stream) end(err error) {
	if s.err == nil {
		s.err = err
		delete(s.conn.streams, s.id)
		s.conn.send(frame{kind: kindClose, id: s.id})
		signal(s.hasNews)
	}
}

func (s *stream) close() {
	s.conn.mutex.Lock()
	defer s.conn.mutex.Unlock()
	s.end(ErrClosed)
}

// take gives a frame of kind 0 if none has come, and a FAILURE as an error.
func (s *stream) take() (frame, error) {
	s.conn.mutex.Lock()
	defer s.conn.mutex.Unlock()
	if len(s.frames) == 0 {
		return frame{}, s.err
	}
	f := s.frames[0]
	s.frames[0], s.frames = frame{}, s.frames[1:]
	if s.owedBytes += len(f.body); s.owedBytes >= creditBatchBytes && s.err == nil {
		s.conn.send(frame{kindCredit, s.id, numberBody(uint32(s.owedBytes))})
		s.owedBytes = 0
	}
	if f.kind == kindFailure {
		return frame{}, failureOf(f)
	}
	return f, nil
}

// await takes the next frame within the attempts' time.
func (s *stream) await(a *attempts) (frame, error) {
	for {
		if f, err := s.take(); f.kind != 0 || err != nil {
			return f, err
		}
		select {
		case <-s.hasNews:
		case <-a.expiry():
			return frame{}, errAbandoned
		case <-a.ctx.Done():
			return frame{}, errAbandoned
		}
	}
}

func (c *conn) setOutOfTouch(isOutOfTouch bool) {
	if c.isOutOfTouch.Swap(isOutOfTouch) != isOutOfTouch {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		for _, stream := range c.streams {
			signal(stream.hasNews)
		}
	}
}
