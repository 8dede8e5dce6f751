"""A network with a delay and a bandwidth, made of relays in front of the members' peer ports. It needs no privilege.

etcd sends on connections that the receiver opened, and Flotilla on those that the sender did. A relay can't tell who
dialed it, so all traffic between members shares one bandwidth, which is the same for both.

One thread carries it all: with a thread for each connection, waking them costs more than the servers' own work.
"""

import heapq
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import median
from threading import Thread
from time import monotonic

READ_BYTES_MAX = 256 << 10
TURN_SECONDS = 0.002
"""A connection takes the link for this long at a time, so that a heartbeat waits for little."""
HELD_BYTES_MAX = 32 << 20
"""For each direction of a connection. Past it the sender is held up."""
IDLE_SECONDS = 0.1
PINGS = 9


@dataclass(frozen=True)
class Link:
    round_trip_ms: float = 0
    megabits_per_s: float | None = None


@dataclass(eq=False)
class _End:
    """One of the two sockets of a relayed connection."""

    socket: socket.socket
    other: "_End" = field(init=False)
    unsent: bytearray = field(default_factory=bytearray)
    held_bytes: int = 0
    """On their way to this socket, or unsent."""
    is_paused: bool = False
    """What was last read from it still has the link, or was its end."""
    is_closing: bool = False
    events: int = 0


def _split(address: str) -> tuple[str, int]:
    host, port = address.rsplit(":", 1)
    return host, int(port)


class Network:
    def __init__(self, link: Link) -> None:
        self.carried_bytes = 0
        self._delay_seconds = link.round_trip_ms / 2e3
        self._bytes_per_s = link.megabits_per_s * 1e6 / 8 if link.megabits_per_s else float("inf")
        self._read_bytes = int(min(READ_BYTES_MAX, self._bytes_per_s * TURN_SECONDS))
        self._free_at = 0.0
        self._poller = select.epoll()
        self._listeners: dict[int, tuple[socket.socket, str]] = {}
        self._ends: dict[int, _End] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._is_open = True
        self._thread = Thread(target=self._run, daemon=True)
        self._thread.start()

    def relay(self, outer: str, inner: str) -> None:
        """From now on, connections to `outer` lead to `inner`."""
        listener = socket.create_server(_split(outer))
        self._listeners[listener.fileno()] = listener, inner
        self._poller.register(listener, select.EPOLLIN)

    def ping(self, outer: str) -> float:
        """The median time of a byte's way there and back, through a new relay at `outer`. It is a little more than
        the delay, since the relay takes time to wake."""
        with socket.create_server((_split(outer)[0], 0)) as listener:
            self.relay(outer, "{}:{}".format(*listener.getsockname()))
            with socket.create_connection(_split(outer)) as near, listener.accept()[0] as far:
                seconds = []
                for _ in range(PINGS):
                    began = monotonic()
                    for sender, receiver in ((near, far), (far, near)):
                        sender.send(b".")
                        receiver.recv(1)
                    seconds.append(monotonic() - began)
        return median(seconds)

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        for each in [*(listener for listener, _ in self._listeners.values()), *(e.socket for e in self._ends.values())]:
            each.close()
        self._poller.close()

    def _run(self) -> None:
        while self._is_open:
            # epoll's own timeout is in whole milliseconds.
            timeout = max(0, self._agenda[0][0] - monotonic()) if self._agenda else IDLE_SECONDS
            for descriptor, events in self._poller.poll(0) if select.select([self._poller], [], [], timeout)[0] else []:
                if descriptor in self._listeners:
                    self._accept(*self._listeners[descriptor])
                elif end := self._ends.get(descriptor):
                    is_readable = end.events & select.EPOLLIN and events != select.EPOLLOUT
                    (self._read if is_readable else self._flush)(end)
            while self._agenda and self._agenda[0][0] <= monotonic():
                heapq.heappop(self._agenda)[2]()

    def _schedule(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), action))

    def _accept(self, listener: socket.socket, inner: str) -> None:
        with suppress(OSError), listener.accept()[0] as dialer, socket.create_connection(_split(inner)) as member:
            near, far = _End(dialer.dup()), _End(member.dup())
            near.other, far.other = far, near
            for end in (near, far):
                end.socket.setblocking(False)
                end.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._ends[end.socket.fileno()] = end
                self._watch(end)

    def _watch(self, end: _End) -> None:
        may_read = not end.is_paused and end.other.held_bytes < HELD_BYTES_MAX
        events = select.EPOLLIN * may_read | select.EPOLLOUT * bool(end.unsent)
        if events != end.events and end.socket.fileno() >= 0:
            if end.events:
                self._poller.unregister(end.socket)
            if events:
                self._poller.register(end.socket, events)
            end.events = events

    def _read(self, end: _End) -> None:
        try:
            data = end.socket.recv(self._read_bytes)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.carried_bytes += len(data)
        end.other.held_bytes += len(data)
        now = monotonic()
        sent_at = self._free_at = max(self._free_at, now) + len(data) / self._bytes_per_s
        self._schedule(sent_at + self._delay_seconds, partial(self._arrive, end.other, data))
        # The next read is ready before the link is, so that a late wake-up doesn't leave it idle.
        end.is_paused = not data or sent_at - TURN_SECONDS > now
        if data and end.is_paused:
            self._schedule(sent_at - TURN_SECONDS, partial(self._resume, end))
        self._flush(end)

    def _resume(self, end: _End) -> None:
        end.is_paused = False
        self._watch(end)

    def _arrive(self, end: _End, data: bytes) -> None:
        end.unsent += data
        end.is_closing |= not data
        self._flush(end)

    def _flush(self, end: _End) -> None:
        try:
            sent = end.socket.send(end.unsent) if end.unsent else 0
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(end.unsent)
        del end.unsent[:sent]
        end.held_bytes -= sent
        if end.is_closing and not end.unsent:
            with suppress(OSError):
                end.socket.shutdown(socket.SHUT_WR)
        for each in (end, end.other):
            self._watch(each)
        if all(each.is_closing and not each.unsent for each in (end, end.other)):
            for each in (end, end.other):
                self._ends.pop(each.socket.fileno(), None)
                each.socket.close()
