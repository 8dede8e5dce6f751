import asyncio

import pytest
from conftest import PATIENCE, Server

from flotilla import AsyncClient, Op, Refused, Span


def test_calls_overlap_on_one_loop_after_another(server: Server) -> None:
    client = AsyncClient(server.endpoints, timeout=PATIENCE)

    async def count() -> list[int]:
        return sorted(await asyncio.gather(*(client.add("n") for _ in range(300))))

    async def read() -> None:
        await client.put("o", "value", ttl=1000)
        assert [kv.value async for kv in client.scan(Span.prefix(""))] == [b"600", b"value"]
        assert await client.get("n") == await client.take(Span.prefix(""))
        with pytest.raises(Refused):
            await client.add("o")

    assert asyncio.run(count()) + asyncio.run(count()) == list(range(1, 601))
    asyncio.run(read())


def test_a_cancelled_wait_loses_no_event_and_leaves_a_queue(server: Server) -> None:
    client = AsyncClient(server.endpoints, timeout=PATIENCE)

    async def queued(count: int) -> None:
        while len(await client.list(Span.prefix("printer/"))) != count:
            await asyncio.sleep(0.01)

    async def run() -> None:
        async with await client.lock("printer") as lock:
            rival = asyncio.create_task(client.lock("printer", ttl=1000))
            await queued(2)
            rival.cancel()
            await queued(1)
            with await client.watch("job") as watch:
                waiting = asyncio.create_task(anext(watch))
                await asyncio.sleep(0)
                waiting.cancel()
                await lock.execute(Op.put("job", "report"))
                events = await anext(changes.events async for changes in watch if changes.events)
                assert events[0].kv.value == b"report"
        assert not await client.list(Span.prefix("printer/"))

    asyncio.run(asyncio.wait_for(run(), PATIENCE))
