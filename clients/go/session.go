package flotilla

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
)

// A session numbers writes, and knows below which number the store may forget their results.
type session struct {
	id        uint64
	doneBelow atomic.Uint64

	mutex sync.Mutex
	// isDone has an entry for each call from doneBelow on.
	isDone []bool
}

func newSession() *session {
	s := &session{id: rand.Uint64()}
	s.doneBelow.Store(1)
	return s
}

func (s *session) number() uint64 {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.isDone = append(s.isDone, false)
	return s.doneBelow.Load() + uint64(len(s.isDone)) - 1
}

func (s *session) retire(call uint64) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.isDone[call-s.doneBelow.Load()] = true
	count := 0
	for count < len(s.isDone) && s.isDone[count] {
		count++
	}
	if count > 0 {
		s.isDone = s.isDone[count:]
		s.doneBelow.Add(uint64(count))
	}
}

// anonymous is the token of a caller who has not logged in. Tokens are told apart by address.
var anonymous = new(string)

// A login holds the token that every call goes with.
type login struct {
	// token is nil while the client must log in.
	token atomic.Pointer[string]
	// turn is held by the one caller who logs in for all.
	turn chan struct{}
}

func newLogin(hasCredentials bool) *login {
	l := &login{turn: make(chan struct{}, 1)}
	if !hasCredentials {
		l.token.Store(anonymous)
	}
	return l
}

// logIn gives the token, which it gets first if there is none.
func (a *attempts) logIn() (*string, error) {
	login := a.client.login
	if token := login.token.Load(); token != nil {
		return token, nil
	}
	select {
	case login.turn <- struct{}{}:
		defer func() { <-login.turn }()
	case <-a.expiry():
		return nil, a.giveUp()
	case <-a.ctx.Done():
		return nil, a.giveUp()
	}
	if token := login.token.Load(); token != nil {
		return token, nil
	}
	nested := *a
	nested.isLogin = true
	answer, err := nested.call(authentication{a.client.config.User, a.client.config.Password})
	var token string
	if err == nil {
		token, err = decode(answer.reply, decodeToken)
	}
	if err != nil && !errors.Is(err, errAuthNotEnabled) {
		return nil, err
	}
	login.token.Store(&token)
	return &token, nil
}
