"""The client of Flotilla, a replicated key-value store: `Client` blocks, and `AsyncClient` is for asyncio."""

import os

from ._native import CacheStatus, Changes, Compare, Event, KeyValue, Op, Result, Span, note_fork
from .asynchronous import AsyncCache, AsyncClient, AsyncLease, AsyncLock, AsyncWatch
from .blocking import Cache, Client, Lease, Lock, Watch
from .errors import Compacted, Error, NotApplied, OutcomeUnknown, Refused

__all__ = [
    "AsyncCache",
    "AsyncClient",
    "AsyncLease",
    "AsyncLock",
    "AsyncWatch",
    "Cache",
    "CacheStatus",
    "Changes",
    "Client",
    "Compacted",
    "Compare",
    "Error",
    "Event",
    "KeyValue",
    "Lease",
    "Lock",
    "NotApplied",
    "Op",
    "OutcomeUnknown",
    "Refused",
    "Result",
    "Span",
    "Watch",
]

os.register_at_fork(after_in_child=note_fork)
