package flotilla

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"
)

const (
	defaultPort = "2379"
	// etcdSuspicion is how long a server may leave the preface unanswered before it is asked whether it is an etcd,
	// which waits for more.
	etcdSuspicion   = 300 * time.Millisecond
	versionTimeout  = time.Second
	versionBytesMax = 4 << 10
	bindID          = 1
)

var errForeignProtocol = errors.New("it does not speak Flotilla's protocol, or wants TLS")

type endpoint struct {
	address string
	// tls is nil for a connection in the clear.
	tls *tls.Config
}

var systemTLS = &tls.Config{}

func parseEndpoint(text string, config *tls.Config) (endpoint, error) {
	spelled := text
	if !strings.Contains(text, "://") {
		spelled = "http://" + text
	}
	if parsed, err := url.Parse(strings.TrimSuffix(spelled, "/")); err == nil && parsed.Hostname() != "" {
		port := cmp.Or(parsed.Port(), defaultPort)
		_, err := strconv.ParseUint(port, 10, 16)
		isBare := *parsed == url.URL{Scheme: parsed.Scheme, Host: parsed.Host}
		if parsed.Scheme == "https" {
			config = cmp.Or(config, systemTLS)
		}
		if err == nil && isBare && (parsed.Scheme == "http" || parsed.Scheme == "https") {
			return endpoint{net.JoinHostPort(parsed.Hostname(), port), config}, nil
		}
	}
	if at := strings.LastIndex(text, "@"); at >= 0 {
		text = "***" + text[at:] // It may hold a password.
	}
	return endpoint{}, fmt.Errorf("flotilla: %q is not an endpoint: expected HOST:PORT, http://HOST:PORT or https://HOST:PORT", text)
}

func parseEndpoints(texts []string, config *tls.Config) (endpoints []endpoint, err error) {
	if len(texts) == 0 {
		return nil, errors.New("flotilla: no endpoint is given")
	}
	endpoints = make([]endpoint, len(texts))
	for index, text := range texts {
		if endpoints[index], err = parseEndpoint(text, config); err != nil {
			return nil, err
		}
	}
	return endpoints, nil
}

// dial gives a socket that is closed when the context ends.
func (e endpoint) dial(ctx context.Context) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", e.address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	if e.tls == nil {
		return socket, nil
	}
	config := e.tls.Clone()
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(e.address)
	}
	secured := tls.Client(socket, config)
	return secured, secured.HandshakeContext(ctx)
}

// isEtcd asks for the page of versions, on which a Flotilla names itself too.
func (e endpoint) isEtcd(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	socket, err := e.dial(ctx)
	if err != nil {
		return false
	}
	if _, err := io.WriteString(socket, "GET /version HTTP/1.0\r\n\r\n"); err != nil {
		return false
	}
	page, err := io.ReadAll(io.LimitReader(socket, versionBytesMax))
	return err == nil && bytes.Contains(page, []byte(`"etcdserver"`)) && !bytes.Contains(page, []byte(`"flotilla"`))
}

// open starts a connection. With a bind, which is the body of a BIND frame, it goes to that shard's core.
func (r *router) open(endpoint endpoint, bind []byte) *conn {
	c := &conn{
		endpoint: endpoint, router: r, hasOutput: make(chan struct{}, 1), lastID: bindID,
		calls: map[uint64]*call{}, streams: map[uint64]*stream{}, token: anonymous, awaitsInfo: true,
	}
	c.asked.Store(int64(clock()))
	ctx, hangUp := context.WithCancel(context.Background())
	c.hangUp = hangUp
	go func() { c.close(c.live(ctx, bind)) }()
	return c
}

func (c *conn) live(ctx context.Context, bind []byte) error {
	socket, err := c.endpoint.dial(ctx)
	if err != nil {
		return err
	}
	reader := bufio.NewReaderSize(hearing{socket, c}, readBufferBytes)
	greeting, infoID := []byte(preface), uint64(0)
	if bind != nil {
		greeting, infoID = frame{kindBind, bindID, bind}.appendTo(greeting), bindID
	}
	if _, err := socket.Write(greeting); err != nil {
		return err
	}
	if err := c.readPreface(ctx, socket, reader); err != nil {
		return err
	}
	server, err := readInfo(reader, infoID)
	if err != nil {
		return err
	}
	c.mutex.Lock()
	c.awaitsInfo = false
	c.asked.Store(0)
	c.info.Store(server)
	c.mutex.Unlock()
	signal(c.router.hasNews)
	go c.write(ctx, socket)
	return c.read(reader)
}

func (c *conn) readPreface(ctx context.Context, socket net.Conn, reader *bufio.Reader) error {
	peek := func(deadline time.Time) ([]byte, error) {
		if err := socket.SetReadDeadline(deadline); err != nil {
			return nil, err
		}
		return reader.Peek(len(preface))
	}
	theirs, err := peek(time.Now().Add(etcdSuspicion))
	if string(theirs) != preface && c.endpoint.isEtcd(ctx) {
		return ErrEtcd
	}
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		theirs, err = peek(time.Time{})
	}
	switch {
	case string(theirs) == preface:
		_, err = reader.Discard(len(preface))
	case err == nil && string(theirs[:4]) == preface[:4]:
		err = errors.New("it speaks another version of Flotilla's protocol")
	case err == nil || errors.Is(err, io.EOF):
		err = errForeignProtocol
	}
	return err
}

func readInfo(reader *bufio.Reader, id uint64) (*info, error) {
	for {
		switch f, err := readFrame(reader); {
		case err != nil:
			return nil, err
		case f.kind == kindFailure:
			return nil, failureOf(f)
		case f.kind == kindInfo && f.id == id:
			return decode(f.body, decodeInfo)
		}
	}
}

// hearing notes each sign of life, so that a long frame is not taken for silence.
type hearing struct {
	socket net.Conn
	conn   *conn
}

func (h hearing) Read(buffer []byte) (int, error) {
	count, err := h.socket.Read(buffer)
	if h.conn.heard.Store(int64(clock())); h.conn.info.Load() != nil {
		h.conn.asked.Store(0)
	}
	return count, err
}
