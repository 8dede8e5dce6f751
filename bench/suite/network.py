"""A network with a delay and a bandwidth, made of relays in front of the members' peer ports. It needs no privilege.

etcd sends on connections that the receiver opened, and Flotilla on those that the sender did. A relay can't tell who
dialed it, so all traffic between members shares one bandwidth, which is the same for both.
"""

import socket
from contextlib import suppress
from dataclasses import dataclass
from queue import Queue
from threading import Lock, Thread
from time import monotonic, sleep

READ_BYTES_MAX = 256 << 10
TURN_SECONDS = 0.002
"""A connection takes the link for this long at a time, so that a heartbeat waits for little."""
READS_IN_FLIGHT_MAX = 4096


@dataclass(frozen=True)
class Link:
    round_trip_ms: float = 0
    megabits_per_s: float | None = None


def _split(address: str) -> tuple[str, int]:
    host, port = address.rsplit(":", 1)
    return host, int(port)


def _sleep_until(moment: float) -> None:
    if (seconds := moment - monotonic()) > 0:
        sleep(seconds)


class Network:
    def __init__(self, link: Link) -> None:
        self.carried_bytes = 0
        self._delay_seconds = link.round_trip_ms / 2e3
        self._bytes_per_s = link.megabits_per_s * 1e6 / 8 if link.megabits_per_s else float("inf")
        self._free_at = 0.0
        self._lock = Lock()
        self._listeners: list[socket.socket] = []

    def relay(self, outer: str, inner: str) -> None:
        """From now on, connections to `outer` lead to `inner`."""
        self._listeners.append(socket.create_server(_split(outer)))
        Thread(target=self._accept, args=(self._listeners[-1], inner), daemon=True).start()

    def close(self) -> None:
        """Connections end when their members do."""
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket, inner: str) -> None:
        with suppress(OSError):
            while True:
                Thread(target=self._connect, args=(listener.accept()[0], inner), daemon=True).start()

    def _connect(self, dialer: socket.socket, inner: str) -> None:
        with suppress(OSError), dialer, socket.create_connection(_split(inner)) as member:
            back = Thread(target=self._carry, args=(member, dialer), daemon=True)
            back.start()
            self._carry(dialer, member)
            back.join()

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        in_flight: Queue[tuple[float, bytes]] = Queue(READS_IN_FLIGHT_MAX)
        delivery = Thread(target=self._deliver, args=(in_flight, sink), daemon=True)
        delivery.start()
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(int(min(READ_BYTES_MAX, self._bytes_per_s * TURN_SECONDS))):
                with self._lock:
                    self.carried_bytes += len(data)
                    sent_at = self._free_at = max(self._free_at, monotonic()) + len(data) / self._bytes_per_s
                in_flight.put((sent_at + self._delay_seconds, data))
                # The next read is ready before the link is, so that a late wake-up doesn't leave it idle.
                _sleep_until(sent_at - TURN_SECONDS)
        in_flight.put((0, b""))
        delivery.join()

    @staticmethod
    def _deliver(in_flight: Queue[tuple[float, bytes]], sink: socket.socket) -> None:
        for arrival, data in iter(in_flight.get, (0, b"")):
            _sleep_until(arrival)
            with suppress(OSError):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
