from collections.abc import Sequence
from os import PathLike
from types import GenericAlias
from typing import Generic, Literal, TypeAlias, TypeVar, final

__all__ = [
    "CacheCore",
    "CacheStatus",
    "Changes",
    "Compare",
    "Core",
    "Doorbell",
    "Event",
    "Feed",
    "KeyValue",
    "LeaseCore",
    "LockCore",
    "Op",
    "Result",
    "Span",
    "Task",
    "note_fork",
]

_T = TypeVar("_T")
_Data: TypeAlias = bytes | str
_Keys: TypeAlias = Span | bytes | str
_Path: TypeAlias = str | PathLike[str]
_Operator: TypeAlias = Literal["==", "!=", "<", ">"]

def note_fork() -> None: ...

@final
class Span:
    @staticmethod
    def prefix(prefix: _Data) -> Span: ...
    @staticmethod
    def between(start: _Data, end: _Data | None = None) -> Span: ...

@final
class Compare:
    @staticmethod
    def missing(key: _Data) -> Compare: ...
    @staticmethod
    def value(keys: _Keys, operator: _Operator, value: _Data) -> Compare: ...
    @staticmethod
    def version(keys: _Keys, operator: _Operator, version: int) -> Compare: ...
    @staticmethod
    def create_revision(keys: _Keys, operator: _Operator, revision: int) -> Compare: ...
    @staticmethod
    def mod_revision(keys: _Keys, operator: _Operator, revision: int) -> Compare: ...
    @staticmethod
    def lease(keys: _Keys, operator: _Operator, lease: int) -> Compare: ...

@final
class Op:
    @staticmethod
    def range(
        keys: _Keys,
        *,
        limit: int = 0,
        revision: int = 0,
        serializable: bool = False,
        keys_only: bool = False,
        count_only: bool = False,
        sort_by: Literal["key", "version", "create_revision", "mod_revision", "value"] = "key",
        descending: bool = False,
    ) -> Op: ...
    @staticmethod
    def put(key: _Data, value: _Data, *, lease: int = 0, previous: bool = False, keep_lease: bool = False) -> Op: ...
    @staticmethod
    def delete(keys: _Keys, *, previous: bool = False) -> Op: ...
    @staticmethod
    def add(key: _Data, delta: int) -> Op: ...
    @staticmethod
    def txn(when: Sequence[Compare] = ..., then: Sequence[Op] = ..., otherwise: Sequence[Op] = ...) -> Op: ...

@final
class KeyValue:
    key: bytes
    value: bytes
    create_revision: int
    mod_revision: int
    version: int
    lease: int

@final
class Result:
    revision: int
    kvs: list[KeyValue]
    count: int
    more: bool
    sum: int
    succeeded: bool
    steps: list[Result]

@final
class Event:
    kv: KeyValue
    previous: KeyValue | None
    is_deletion: bool

@final
class Changes:
    revision: int
    events: list[Event]
    is_stale: bool

@final
class CacheStatus:
    revision: int
    is_stale: bool
    error: str | None

@final
class Doorbell:
    def fileno(self) -> int: ...
    def take_tickets(self) -> list[int]: ...

@final
class Task(Generic[_T]):
    @classmethod
    def __class_getitem__(cls, key: object) -> GenericAlias: ...
    def wait(self) -> _T: ...
    def poll(self, doorbell: Doorbell, ticket: int) -> tuple[_T] | None: ...
    def cancel(self) -> None: ...

@final
class Feed(Generic[_T]):
    @classmethod
    def __class_getitem__(cls, key: object) -> GenericAlias: ...
    def next(self) -> Task[_T | None]: ...
    def close(self) -> None: ...

@final
class LeaseCore:
    id: int
    def is_lost(self) -> bool: ...
    def revoke(self) -> Task[None]: ...

@final
class LockCore:
    fence: int
    def guard(self) -> Compare: ...
    def is_lost(self) -> bool: ...
    def execute(self, ops: Sequence[Op]) -> Task[Result]: ...
    def release(self) -> Task[None]: ...

@final
class CacheCore:
    def get(self, key: _Data) -> KeyValue | None: ...
    def list(self) -> Sequence[KeyValue]: ...
    def status(self) -> CacheStatus: ...
    def changed(self) -> Task[None]: ...
    def close(self) -> None: ...

@final
class Core:
    def __new__(
        cls,
        endpoints: Sequence[str],
        timeout: float,
        credentials: tuple[str, str] | None,
        ca: _Path | None,
        identity: tuple[_Path, _Path] | None,
        read_from_followers: bool,
    ) -> Core: ...
    def close(self) -> None: ...
    def execute(self, op: Op) -> Task[Result]: ...
    def put(self, key: _Data, value: _Data, lease: int, ttl: float | None) -> Task[int]: ...
    def add(self, key: _Data, delta: int, ttl: float | None) -> Task[int]: ...
    def get(self, key: _Data, local: bool) -> Task[KeyValue | None]: ...
    def list(self, keys: _Keys) -> Task[Sequence[KeyValue]]: ...
    def delete(self, keys: _Keys) -> Task[int]: ...
    def take(self, keys: _Keys) -> Task[KeyValue | None]: ...
    def compact(self, revision: int) -> Task[None]: ...
    def scan(self, keys: _Keys, revision: int, keys_only: bool) -> Feed[Sequence[KeyValue]]: ...
    def watch(self, keys: _Keys, start_revision: int, previous: bool) -> Task[Feed[Changes]]: ...
    def cache(self, keys: _Keys) -> Task[CacheCore]: ...
    def lease(self, ttl: float) -> Task[LeaseCore]: ...
    def lock(self, name: _Data, ttl: float) -> Task[LockCore]: ...
