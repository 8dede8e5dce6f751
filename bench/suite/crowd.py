"""Connections that misbehave, which no client library would let them do."""

import resource
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .node import Node
from .tools import ROOT

KEY = "greeting"
"""The key that the golden frames read."""

NATIVE_PREFACE = b"FLOT" + struct.pack("<I", 1)
NATIVE_REQUEST = 1
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS = 1, 4


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(SETTINGS, 0, 0)


def _call(stream: int, method: str, message_bytes: int, sent: bytes) -> bytes:
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/etcdserverpb.KV/{method}",
        ":authority": "bench",
        "content-type": "application/grpc",
    }
    # In HPACK a zero, and then each string after its length, is a field that no table keeps.
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()).encode()
    flags = END_STREAM if len(sent) == message_bytes else 0
    body = struct.pack(">BI", 0, message_bytes) + sent
    return _frame(HEADERS, END_HEADERS, stream, block) + _frame(DATA, flags, stream, body)


def gets(is_native: bool, count: int) -> bytes:
    """A connection's opening, and `count` reads of `KEY`."""
    if is_native:
        lines = (ROOT / "schema" / "golden_frames.txt").read_text().splitlines()
        frame = bytes.fromhex(dict(line.split() for line in lines if line.startswith("rust."))["rust.get"])
        return NATIVE_PREFACE + b"".join(frame[:8] + struct.pack("<Q", 1 + call) + frame[16:] for call in range(count))
    request = f"\n{len(KEY):c}{KEY}".encode()
    return HTTP2_PREFACE + b"".join(_call(1 + 2 * call, "Range", len(request), request) for call in range(count))


def half_request(is_native: bool, sent_bytes: int) -> bytes:
    """A connection's opening, and the first half of a request."""
    if is_native:
        return NATIVE_PREFACE + struct.pack("<IIQ", 2 * sent_bytes, NATIVE_REQUEST, 1) + bytes(sent_bytes)
    return HTTP2_PREFACE + _call(1, "Put", 2 * sent_bytes, bytes(sent_bytes))


@contextmanager
def connected(node: Node, count: int, opening: bytes) -> Iterator[None]:
    """Each connection sends `opening`, and reads nothing."""
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))
    host, port = node.address.split(":")
    with ExitStack() as sockets:
        for _ in range(count):
            connection = sockets.enter_context(socket.socket())
            # With loopback's usual sizes the kernel would take all the replies off the server's hands.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.settimeout(30)
            connection.connect((host, int(port)))
            connection.sendall(opening)
        yield
