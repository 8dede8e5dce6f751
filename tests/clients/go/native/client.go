// Package native is a small client of Flotilla's native protocol.
package native

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"flotilla/example/schema"

	flatbuffers "github.com/google/flatbuffers/go"
)

const (
	// Preface is the first bytes that each side sends.
	Preface       = "FLOT\x01\x00\x00\x00"
	headerBytes   = 16
	replyBytesMax = 256 << 20

	kindRequest       = 1
	kindWatch         = 4
	kindCredit        = 7
	kindClose         = 8
	kindInfo          = 129
	kindReply         = 130
	kindFailure       = 131
	kindWatchResponse = 132
)

// Failure is a server's refusal.
type Failure struct{ schema.FailureT }

func (failure *Failure) Error() string { return failure.Message }

// Client does one thing at a time on one connection, and retries nothing.
type Client struct {
	Info    *schema.InfoT
	wire    io.ReadWriter
	session uint64
	lastID  uint64
}

// Greet does the handshake. The session must be random.
func Greet(wire io.ReadWriter, session uint64) (*Client, error) {
	answer := make([]byte, len(Preface))
	if _, err := io.WriteString(wire, Preface); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(wire, answer); err != nil {
		return nil, err
	}
	if string(answer) != Preface {
		return nil, fmt.Errorf("the server's preface is %q", answer)
	}
	client := &Client{wire: wire, session: session}
	body, err := client.receive(kindInfo)
	if err != nil {
		return nil, err
	}
	client.Info = schema.GetRootAsInfo(body, 0).UnPack()
	return client, nil
}

func (client *Client) send(kind uint32, body []byte) error {
	frame := binary.LittleEndian.AppendUint32(nil, uint32(len(body)))
	frame = binary.LittleEndian.AppendUint32(frame, kind)
	frame = binary.LittleEndian.AppendUint64(frame, client.lastID)
	_, err := client.wire.Write(append(frame, body...))
	return err
}

// receive gives the body of the next frame for the present id, passing over those of a stream that was closed.
func (client *Client) receive(kind uint32) ([]byte, error) {
	for {
		header := make([]byte, headerBytes)
		if _, err := io.ReadFull(client.wire, header); err != nil {
			return nil, err
		}
		length, got := binary.LittleEndian.Uint32(header), binary.LittleEndian.Uint32(header[4:])
		if length > replyBytesMax {
			return nil, errors.New("the server sent an oversized frame")
		}
		body := make([]byte, length)
		if _, err := io.ReadFull(client.wire, body); err != nil {
			return nil, err
		}
		switch {
		case binary.LittleEndian.Uint64(header[8:]) != client.lastID:
		case got == kind:
			return body, nil
		case got == kindFailure:
			return nil, &Failure{*schema.GetRootAsFailure(body, 0).UnPack()}
		default:
			return nil, fmt.Errorf("the server sent a frame of kind %d", got)
		}
	}
}

func pack(table func(*flatbuffers.Builder) flatbuffers.UOffsetT) []byte {
	builder := flatbuffers.NewBuilder(0)
	builder.Finish(table(builder))
	return builder.FinishedBytes()
}

// write numbers the request, so that it would apply once if it were sent again.
func (client *Client) write(request *schema.RequestT) (*schema.ReplyT, error) {
	request.Once = &schema.OnceT{Session: client.session, Call: client.lastID + 1, DoneBelow: client.lastID + 1}
	return client.Call(request)
}

// Call sends any request as it is, and waits for its reply.
func (client *Client) Call(request *schema.RequestT) (*schema.ReplyT, error) {
	client.lastID++
	if err := client.send(kindRequest, pack(request.Pack)); err != nil {
		return nil, err
	}
	body, err := client.receive(kindReply)
	if err != nil {
		return nil, err
	}
	return schema.GetRootAsReply(body, 0).UnPack(), nil
}

// RequestOf wraps a body, such as a *schema.PutT.
func RequestOf(kind schema.RequestBody, body any) *schema.RequestT {
	return &schema.RequestT{Body: &schema.RequestBodyT{Type: kind, Value: body}}
}

func putRequest(key, value string) *schema.RequestT {
	return RequestOf(schema.RequestBodyPut, &schema.PutT{Key: []byte(key), Value: []byte(value)})
}

// Put gives the revision of the write.
func (client *Client) Put(key, value string) (int64, error) {
	reply, err := client.write(putRequest(key, value))
	if err != nil {
		return 0, err
	}
	return reply.Header.Revision, nil
}

// Get gives no key if it is missing, and otherwise one.
func (client *Client) Get(key string) ([]*schema.KeyValueT, error) {
	reply, err := client.Call(RequestOf(schema.RequestBodyRangeRequest, &schema.RangeRequestT{Key: []byte(key)}))
	if err != nil {
		return nil, err
	}
	return reply.Body.Value.(*schema.RangeResultT).Kvs, nil
}

// Swap is a transaction: it sets the key to next if it holds expected.
func (client *Client) Swap(key, expected, next string) (bool, error) {
	txn := &schema.TxnT{
		Compare: []*schema.CompareT{{Key: []byte(key), Target: schema.CompareTargetValue, Value: []byte(expected)}},
		Success: []*schema.RequestT{putRequest(key, next)},
	}
	reply, err := client.write(RequestOf(schema.RequestBodyTxn, txn))
	if err != nil {
		return false, err
	}
	return reply.Body.Value.(*schema.TxnResultT).Succeeded, nil
}

// Watch shows visit each change to the key from a revision on, until visit says false.
func (client *Client) Watch(key string, start int64, visit func(*schema.EventT) bool) error {
	client.lastID++
	err := client.send(kindWatch, pack((&schema.WatchRequestT{Key: []byte(key), StartRevision: start}).Pack))
	for err == nil {
		var body []byte
		if body, err = client.receive(kindWatchResponse); err != nil {
			break
		}
		response := schema.GetRootAsWatchResponse(body, 0).UnPack()
		if response.Notice == schema.WatchNoticeRefused || response.Notice == schema.WatchNoticeCompacted {
			return errors.Join(fmt.Errorf("the watch ended: %v", response.Notice), client.send(kindClose, nil))
		}
		for _, event := range response.Events {
			if !visit(event) {
				return client.send(kindClose, nil)
			}
		}
		err = client.send(kindCredit, binary.LittleEndian.AppendUint32(nil, uint32(len(body))))
	}
	return err
}
