package flotilla

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
)

const (
	preface       = "FLOT\x01\x00\x00\x00"
	headerBytes   = 16
	replyBytesMax = 256 << 20
)

type frameKind uint32

const (
	kindRequest frameKind = 1
	kindPing    frameKind = 2
	kindToken   frameKind = 3
	kindWatch   frameKind = 4
	kindRange   frameKind = 5
	kindCredit  frameKind = 7
	kindClose   frameKind = 8
	kindBatch   frameKind = 9
	kindBind    frameKind = 10

	kindInfo          frameKind = 129
	kindReply         frameKind = 130
	kindFailure       frameKind = 131
	kindWatchResponse frameKind = 132
	kindEnd           frameKind = 134
	kindResults       frameKind = 135
)

type frame struct {
	kind frameKind
	id   uint64
	body []byte
}

func (f frame) appendTo(out []byte) []byte {
	out = binary.LittleEndian.AppendUint32(out, uint32(len(f.body)))
	out = binary.LittleEndian.AppendUint32(out, uint32(f.kind))
	return append(binary.LittleEndian.AppendUint64(out, f.id), f.body...)
}

func numberBody(number uint32) []byte { return binary.LittleEndian.AppendUint32(nil, number) }

// readFrame gives a body of its own, but for RESULTS, whose body may be the reader's buffer until the next read.
func readFrame(reader *bufio.Reader) (frame, error) {
	header, err := reader.Peek(headerBytes)
	if err != nil {
		return frame{}, err
	}
	length := binary.LittleEndian.Uint32(header)
	f := frame{kind: frameKind(binary.LittleEndian.Uint32(header[4:])), id: binary.LittleEndian.Uint64(header[8:])}
	if length > replyBytesMax {
		return f, fmt.Errorf("it sent a frame of %d bytes", length)
	}
	if _, err = reader.Discard(headerBytes); err != nil {
		return f, err
	}
	if f.kind == kindResults && int(length) <= reader.Size() {
		if f.body, err = reader.Peek(int(length)); err == nil {
			f.body = f.body[:length:length]
			_, err = reader.Discard(int(length))
		}
		return f, err
	}
	f.body = make([]byte, length)
	_, err = io.ReadFull(reader, f.body)
	return f, err
}
