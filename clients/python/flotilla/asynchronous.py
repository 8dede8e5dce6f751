"""The client for asyncio. The blocking classes document the methods. A cancelled write may still be applied."""

from collections.abc import AsyncIterator, Sequence
from contextlib import closing
from typing import Self

from ._common import BaseCache, BaseClient, BaseLease, BaseLock, BaseWatch, Data, Keys
from ._loop import finish
from ._native import CacheStatus, Changes, KeyValue, Op, Result


class AsyncWatch(BaseWatch):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Changes:
        if (changes := await finish(self._feed.next())) is None:
            raise StopAsyncIteration
        return changes


class AsyncLease(BaseLease):
    async def revoke(self) -> None:
        await finish(self._core.revoke())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.revoke()


class AsyncLock(BaseLock):
    async def execute(self, *ops: Op) -> Result:
        return await finish(self._core.execute(ops))

    async def release(self) -> None:
        await finish(self._core.release())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()


class AsyncCache(BaseCache):
    async def updates(self) -> AsyncIterator[CacheStatus]:
        while True:
            changed = self._core.changed()
            yield self.status
            await finish(changed)


class AsyncClient(BaseClient):
    """It belongs to no one event loop."""

    async def put(self, key: Data, value: Data, *, lease: int = 0, ttl: float | None = None) -> int:
        return await finish(self._core.put(key, value, lease, ttl))

    async def get(self, key: Data, *, local: bool = False) -> KeyValue | None:
        return await finish(self._core.get(key, local))

    async def add(self, key: Data, delta: int = 1, *, ttl: float | None = None) -> int:
        return await finish(self._core.add(key, delta, ttl))

    async def list(self, keys: Keys) -> Sequence[KeyValue]:
        return await finish(self._core.list(keys))

    async def delete(self, keys: Keys) -> int:
        return await finish(self._core.delete(keys))

    async def take(self, keys: Keys) -> KeyValue | None:
        return await finish(self._core.take(keys))

    async def execute(self, op: Op) -> Result:
        return await finish(self._core.execute(op))

    async def compact(self, revision: int) -> None:
        await finish(self._core.compact(revision))

    async def scan(self, keys: Keys, *, revision: int = 0, keys_only: bool = False) -> AsyncIterator[KeyValue]:
        with closing(self._core.scan(keys, revision, keys_only)) as chunks:
            while (chunk := await finish(chunks.next())) is not None:
                for kv in chunk:
                    yield kv

    async def watch(self, keys: Keys, *, start_revision: int = 0, previous: bool = False) -> AsyncWatch:
        return AsyncWatch(await finish(self._core.watch(keys, start_revision, previous)))

    async def cache(self, keys: Keys) -> AsyncCache:
        return AsyncCache(await finish(self._core.cache(keys)))

    async def lease(self, ttl: float) -> AsyncLease:
        return AsyncLease(await finish(self._core.lease(ttl)))

    async def lock(self, name: Data, ttl: float = 60) -> AsyncLock:
        return AsyncLock(await finish(self._core.lock(name, ttl)))
