"""An example client of Flotilla's native protocol, written from docs/protocol.md and schema/.

example.py live HOST:PORT    takes a tour of a server
example.py golden FILE       takes the same tour of recorded answers, and checks the frames that it sends
"""

# flatc's generated classes have no types.
# ruff: noqa: ANN401

# mypy: disable-error-code="import-untyped,import-not-found"

import io
import secrets
import socket
import struct
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import flatbuffers
import flotilla_generated as schema

PREFACE = b"FLOT" + struct.pack("<I", 1)
HEADER = struct.Struct("<IIQ")
REPLY_BYTES_MAX = 256 << 20
REQUEST, WATCH, CREDIT, CLOSE = 1, 4, 7, 8
INFO, REPLY, FAILURE, WATCH_RESPONSE = 129, 130, 131, 132
EMPTY_KEY = 1


class RefusedError(Exception):
    """A Failure frame."""

    def __init__(self, failure: Any) -> None:
        super().__init__(failure.message)
        self.code: int = failure.code
        self.outcome_unknown: bool = failure.outcomeUnknown


def pack(table: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder))
    return bytes(builder.Output())


def bytes_of(vector: Any) -> bytes:
    """An absent vector is None, and a present one is a numpy array if numpy is installed."""
    return b"" if vector is None else bytes(vector)


def put_request(key: bytes, value: bytes) -> Any:
    return schema.RequestT(schema.RequestBody.Put, schema.PutT(key, value))


class Client:
    """Does one thing at a time on one connection, and retries nothing. The session must be random."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], None], session: int) -> None:
        self._read, self._write, self._session, self._id = read, write, session, 0
        write(PREFACE)
        if (preface := self._read_exactly(len(PREFACE))) != PREFACE:
            raise ConnectionError(f"the server's preface is {preface!r}")
        self.info = schema.InfoT.InitFromPackedBuf(self._receive(INFO))

    def _read_exactly(self, length: int) -> bytes:
        if len(data := self._read(length)) < length:
            raise ConnectionError("the server closed the connection")
        return data

    def _send(self, kind: int, body: bytes = b"") -> None:
        self._write(HEADER.pack(len(body), kind, self._id) + body)

    def _receive(self, kind: int) -> bytes:
        """The body of the next frame for the present id, passing over those of a stream that was closed."""
        while True:
            length, got, frame_id = HEADER.unpack(self._read_exactly(HEADER.size))
            if length > REPLY_BYTES_MAX:
                raise ConnectionError("the server sent an oversized frame")
            body = self._read_exactly(length)
            if frame_id != self._id:
                continue
            if got == FAILURE:
                raise RefusedError(schema.FailureT.InitFromPackedBuf(body))
            if got != kind:
                raise ConnectionError(f"the server sent a frame of kind {got}")
            return body

    def _call(self, request: Any, *, is_write: bool) -> Any:
        self._id += 1
        if is_write:
            request.once = schema.OnceT(session=self._session, call=self._id, doneBelow=self._id)
        self._send(REQUEST, pack(request))
        return schema.ReplyT.InitFromPackedBuf(self._receive(REPLY))

    def put(self, key: bytes, value: bytes) -> int:
        """Gives the revision of the write."""
        return int(self._call(put_request(key, value), is_write=True).header.revision)

    def get(self, key: bytes) -> bytes | None:
        request = schema.RequestT(schema.RequestBody.RangeRequest, schema.RangeRequestT(key))
        kvs = self._call(request, is_write=False).body.kvs
        return bytes_of(kvs[0].value) if kvs else None

    def swap(self, key: bytes, expected: bytes, value: bytes) -> bool:
        """A transaction: sets the key to `value` if it holds `expected`."""
        compare = schema.CompareT(key, target=schema.CompareTarget.Value, value=expected)
        txn = schema.TxnT([compare], [put_request(key, value)])
        return bool(self._call(schema.RequestT(schema.RequestBody.Txn, txn), is_write=True).body.succeeded)

    def watch(self, key: bytes, start_revision: int) -> Generator[Any, None, None]:
        """Each change to the key. Close the generator before the next call."""
        self._id += 1
        self._send(WATCH, pack(schema.WatchRequestT(key=key, startRevision=start_revision)))
        try:
            while True:
                body = self._receive(WATCH_RESPONSE)
                response = schema.WatchResponseT.InitFromPackedBuf(body)
                if response.notice in (schema.WatchNotice.Refused, schema.WatchNotice.Compacted):
                    raise LookupError(f"the watch ended with notice {response.notice}")
                yield from response.events or []
                self._send(CREDIT, struct.pack("<I", len(body)))
        finally:
            self._send(CLOSE)


def expect(got: object, expected: object) -> None:
    if got != expected:
        sys.exit(f"got {got!r}, not {expected!r}")


def tour(client: Client) -> None:
    expect(client.info.shardCount > 0, True)
    revision = client.put(b"greeting", b"hello")
    expect(client.get(b"greeting"), b"hello")
    expect(client.swap(b"greeting", b"hello", b"bye"), True)
    with closing(client.watch(b"greeting", revision)) as events:
        expect([bytes(event.kv.value) for event in islice(events, 2)], [b"hello", b"bye"])
    try:
        expect(client.get(b""), "a refusal")
    except RefusedError as refusal:
        expect((refusal.code, refusal.outcome_unknown), (EMPTY_KEY, False))


def check_golden(path: Path) -> None:
    golden = dict(line.split(" ", 1) for line in path.read_text().splitlines())
    names = ["info", "put", "get", "txn", "created", "events", "failure"]
    answers = io.BytesIO(PREFACE + b"".join(bytes.fromhex(golden[f"server.{name}"]) for name in names))
    sent: list[bytes] = []
    tour(Client(answers.read, sent.append, session=7))
    frames = zip(["python.put", "python.get", "python.txn", "python.watch"], sent[1:5], strict=True)
    if changed := [f"{name} {frame.hex()}" for name, frame in frames if golden.get(name) != frame.hex()]:
        sys.exit("\n".join(["the frames are now:", *changed]))


def main() -> None:
    match sys.argv[1:]:
        case ["golden", path]:
            check_golden(Path(path))
        case ["live", address]:
            host, port = address.rsplit(":", 1)
            with socket.create_connection((host, int(port)), timeout=60) as connection:
                tour(Client(connection.makefile("rb").read, connection.sendall, secrets.randbits(64)))
        case _:
            sys.exit(__doc__)
    print("python:", sys.argv[1], "ok")


if __name__ == "__main__":
    main()
