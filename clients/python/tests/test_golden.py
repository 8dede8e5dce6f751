"""The conversation in schema/golden_frames.txt, with the test in the server's part."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import PATIENCE

from flotilla import Client, Compare, Op

PREFACE = b"FLOT\x01\0\0\0"
PING = 2
LINES = (Path(__file__).parents[3] / "schema/golden_frames.txt").read_text().splitlines()[1:]
GOLDEN = {name: bytes.fromhex(frame) for name, frame in map(str.split, LINES)}
# Where a write's body has its session, which is random.
SESSION = slice(32, 40)


def converse(client: Client) -> None:
    assert client.put("greeting", "hello") == 2
    kv = client.get("greeting")
    assert kv is not None
    assert (kv.value, kv.create_revision, kv.version) == (b"hello", 2, 1)
    # The transaction is the session's third write.
    client.put("greeting", "hello")
    assert client.execute(Op.txn([Compare.value("greeting", "==", "hello")], [Op.put("greeting", "bye")])).succeeded
    with client.watch("greeting", start_revision=2) as watch:
        events = next(changes.events for changes in watch if changes.events)
    assert [event.kv.value for event in events] == [b"hello", b"bye"]


def test_the_client_sends_the_golden_requests_and_reads_the_golden_answers() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as caller:
        done = caller.submit(converse, Client([f"127.0.0.1:{listener.getsockname()[1]}"], timeout=PATIENCE))
        with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            assert incoming.read(len(PREFACE)) == PREFACE
            connection.sendall(PREFACE + GOLDEN["server.info"])

            def answer(*names: str) -> bytes:
                while True:
                    length, kind, frame_id = struct.unpack("<II8s", incoming.read(16))
                    body = bytearray(incoming.read(length))
                    for name in ["info"] if kind == PING else names:
                        frame = GOLDEN[f"server.{name}"]
                        connection.sendall(frame[:8] + frame_id + frame[16:])
                    if kind != PING:
                        if names[0] in ("put", "txn"):
                            body[SESSION] = GOLDEN["rust.put"][16:][SESSION]
                        return bytes(body)

            sent = {"put": answer("put"), "get": answer("get")}
            answer("put")
            sent["txn"] = answer("txn")
            answer("created", "events")
            done.result(PATIENCE)
    for name, body in sent.items():
        assert body.rstrip(b"\0") == GOLDEN[f"rust.{name}"][16:].rstrip(b"\0"), name
