"""The client for threads. Each method waits without the GIL, and Ctrl-C ends the wait."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Self

from ._common import BaseCache, BaseClient, BaseLease, BaseLock, BaseWatch, Data, Keys
from ._native import CacheStatus, Changes, KeyValue, Op, Result


class Watch(BaseWatch):
    """Every change to a span, once and in order, across failovers. It says when it is stale, and when no more."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Changes:
        if (changes := self._feed.next().wait()) is None:
            raise StopIteration
        return changes


class Lease(BaseLease):
    """Renews itself until it is revoked, by leaving its `with` block or by dropping the last reference to it."""

    def revoke(self) -> None:
        """Ends the lease and deletes its keys."""
        self._core.revoke().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


class Lock(BaseLock):
    """A holder that is paused may lose it without knowing, so write through `execute`, or pass on `fence`."""

    def execute(self, *ops: Op) -> Result:
        """Runs the operations in one transaction if the lock is still held, and otherwise raises `Refused`."""
        return self._core.execute(ops).wait()

    def release(self) -> None:
        self._core.release().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Cache(BaseCache):
    """A span in memory, kept current in the background. It lists again after a compaction or a restore."""

    def updates(self) -> Iterator[CacheStatus]:
        """The status now, and again after any change to it or to the keys."""
        while True:
            changed = self._core.changed()
            yield self.status
            changed.wait()


class Client(BaseClient):
    """Share one among all threads. Calls that overlap may apply in any order."""

    def put(self, key: Data, value: Data, *, lease: int = 0, ttl: float | None = None) -> int:
        """Returns the revision of the write. With `ttl`, the key goes after that many seconds."""
        return self._core.put(key, value, lease, ttl).wait()

    def get(self, key: Data, *, local: bool = False) -> KeyValue | None:
        """Linearizable; or if `local`, with no quorum round, yet never older than what this client has seen."""
        return self._core.get(key, local).wait()

    def add(self, key: Data, delta: int = 1, *, ttl: float | None = None) -> int:
        """Adds to a decimal integer and returns the sum. `ttl` is given to a key that has no lease yet."""
        return self._core.add(key, delta, ttl).wait()

    def list(self, keys: Keys) -> Sequence[KeyValue]:
        """Every key of the span, in one reply. `scan` suits large spans."""
        return self._core.list(keys).wait()

    def delete(self, keys: Keys) -> int:
        """Returns the number of keys that it removed."""
        return self._core.delete(keys).wait()

    def take(self, keys: Keys) -> KeyValue | None:
        """Deletes the first key of the span and returns it, in one step."""
        return self._core.take(keys).wait()

    def execute(self, op: Op) -> Result:
        return self._core.execute(op).wait()

    def compact(self, revision: int) -> None:
        """Discards history below the revision."""
        self._core.compact(revision).wait()

    def scan(self, keys: Keys, *, revision: int = 0, keys_only: bool = False) -> Iterator[KeyValue]:
        """Any number of keys at one revision, in order and in bounded memory."""
        with closing(self._core.scan(keys, revision, keys_only)) as chunks:
            while (chunk := chunks.next().wait()) is not None:
                yield from chunk

    def watch(self, keys: Keys, *, start_revision: int = 0, previous: bool = False) -> Watch:
        """The watch is in place when this returns."""
        return Watch(self._core.watch(keys, start_revision, previous).wait())

    def cache(self, keys: Keys) -> Cache:
        return Cache(self._core.cache(keys).wait())

    def lease(self, ttl: float) -> Lease:
        """The TTL is rounded up to whole seconds."""
        return Lease(self._core.lease(ttl).wait())

    def lock(self, name: Data, ttl: float = 60) -> Lock:
        """Waits its turn for as long as it takes. The lock is released within `ttl` seconds of its holder's death."""
        return Lock(self._core.lock(name, ttl).wait())
