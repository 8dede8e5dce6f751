"""What the blocking and the asyncio classes share: everything that never waits."""

from collections.abc import Sequence
from os import PathLike
from typing import Self, TypeAlias

from ._native import CacheCore, CacheStatus, Changes, Compare, Core, Feed, KeyValue, LeaseCore, LockCore, Span

Data: TypeAlias = bytes | str
Keys: TypeAlias = Span | bytes | str
Path: TypeAlias = str | PathLike[str]


class Closing:
    """A context manager that closes itself."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BaseClient(Closing):
    def __init__(
        self,
        endpoints: Sequence[str],
        *,
        timeout: float = 5.0,
        credentials: tuple[str, str] | None = None,
        ca: Path | None = None,
        identity: tuple[Path, Path] | None = None,
        read_from_followers: bool = False,
    ) -> None:
        """Connects when it is first used.

        `timeout` limits a call, with its retries, in seconds. `credentials` are a user and a password. `ca` is a PEM
        file of authorities and turns TLS on; `identity` is the PEM files of a certificate and its key.
        """
        self._core = Core(endpoints, timeout, credentials, ca, identity, read_from_followers)

    def close(self) -> None:
        """Takes no more calls. The connection ends once the watches, leases, locks and caches have."""
        self._core.close()


class BaseWatch(Closing):
    def __init__(self, feed: Feed[Changes]) -> None:
        self._feed = feed

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._feed.close()


class BaseLease:
    def __init__(self, core: LeaseCore) -> None:
        self._core = core
        self.id = core.id

    @property
    def is_lost(self) -> bool:
        """True once it can't be counted on: the store no longer has it, or its TTL has passed with no renewal."""
        return self._core.is_lost()


class BaseLock:
    def __init__(self, core: LockCore) -> None:
        self._core = core
        #: Higher for each later holder.
        self.fence = core.fence

    @property
    def guard(self) -> Compare:
        """Holds only while the lock is still held."""
        return self._core.guard()

    @property
    def is_lost(self) -> bool:
        """True once the lock can't be counted on."""
        return self._core.is_lost()


class BaseCache(Closing):
    def __init__(self, core: CacheCore) -> None:
        self._core = core

    def get(self, key: Data) -> KeyValue | None:
        return self._core.get(key)

    def list(self) -> Sequence[KeyValue]:
        """Every key in order, as of one revision."""
        return self._core.list()

    @property
    def status(self) -> CacheStatus:
        return self._core.status()

    def close(self) -> None:
        self._core.close()
