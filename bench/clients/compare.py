"""Times the Python client and aetcd on one Flotilla, taking them in turn, both on asyncio.

It prints the medians of its rounds, and the CPU time that this process spent for each operation.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import aetcd

import flotilla

SMALL, LARGE = bytes(256), bytes(16 << 10)
SMALL_KEYS = [b"small/%06d" % number for number in range(10_000)]
LARGE_KEYS = [b"large/%06d" % number for number in range(1000)]
RANGE_PREFIX, RANGE_COUNT = b"small/000", 1000
WATCH_COUNT = 32


@dataclass
class Driver:
    """One client. Its reads give the values, and its watch gives each event's."""

    name: str
    put: Callable[[bytes, bytes], Awaitable[object]]
    get: Callable[[bytes], Awaitable[Any]]
    values: Callable[[bytes], Awaitable[list[bytes]]]
    watch: Callable[[bytes], AsyncIterator[bytes]]


def native(client: flotilla.AsyncClient) -> Driver:
    async def values(prefix: bytes) -> list[bytes]:
        return [kv.value for kv in await client.list(flotilla.Span.prefix(prefix))]

    async def watch(prefix: bytes) -> AsyncIterator[bytes]:
        with await client.watch(flotilla.Span.prefix(prefix)) as watching:
            async for changes in watching:
                for event in changes.events:
                    yield event.kv.value

    return Driver("native", client.put, client.get, values, watch)


def over_grpc(client: aetcd.Client) -> Driver:
    async def values(prefix: bytes) -> list[bytes]:
        return [kv.value for kv in await client.get_prefix(prefix)]

    async def watch(prefix: bytes) -> AsyncIterator[bytes]:
        watching = await client.watch_prefix(prefix)
        try:
            async for event in watching:
                yield event.kv.value
        finally:
            await watching.cancel()

    return Driver("aetcd", client.put, client.get, values, watch)


@dataclass
class Tally:
    operations: int = 0
    is_over: bool = False


Worker = Callable[[Driver, Tally], Coroutine[None, None, None]]


def puts(keys: list[bytes], value: bytes, counts_for: int = 1) -> Worker:
    async def work(driver: Driver, tally: Tally) -> None:
        while not tally.is_over:
            await driver.put(random.choice(keys), value)
            tally.operations += counts_for

    return work


def gets(keys: list[bytes], value: bytes) -> Worker:
    async def work(driver: Driver, tally: Tally) -> None:
        while not tally.is_over:
            assert len((await driver.get(random.choice(keys))).value) == len(value)
            tally.operations += 1

    return work


async def ranges(driver: Driver, tally: Tally) -> None:
    while not tally.is_over:
        assert len(await driver.values(RANGE_PREFIX)) == RANGE_COUNT
        tally.operations += 1


async def events(driver: Driver, tally: Tally) -> None:
    async for _ in driver.watch(b"watched/"):
        tally.operations += 1


WORKS: dict[str, list[Worker]] = {
    "put, 512 in flight": [puts(SMALL_KEYS, SMALL)] * 512,
    "get, 512 in flight": [gets(SMALL_KEYS, SMALL)] * 512,
    "put, 1 in flight": [puts(SMALL_KEYS, SMALL)],
    "get, 1 in flight": [gets(SMALL_KEYS, SMALL)],
    "put of 16 KiB, 64 in flight": [puts(LARGE_KEYS, LARGE)] * 64,
    "get of 16 KiB, 64 in flight": [gets(LARGE_KEYS, LARGE)] * 64,
    "range of 1,000 keys, 8 in flight": [ranges] * 8,
    "events, 32 watches and 32 writers": [events, puts([b"watched/key"], SMALL, counts_for=0)] * WATCH_COUNT,
}


async def trial(workers: list[Worker], driver: Driver, seconds: float) -> tuple[float, float]:
    """The operations a second, and the microseconds of CPU for each."""
    tally = Tally()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(worker(driver, tally)) for worker in workers]
        await asyncio.sleep(seconds / 8)
        before, cpu, start = tally.operations, time.process_time(), time.perf_counter()
        await asyncio.sleep(seconds)
        count, cpu, elapsed = tally.operations - before, time.process_time() - cpu, time.perf_counter() - start
        tally.is_over = True
        for worker, task in zip(workers, tasks, strict=True):
            if worker is events:
                task.cancel()
    return count / elapsed, cpu * 1e6 / max(count, 1)


async def main(endpoint: str, seconds: float, rounds: int) -> None:
    host, port = endpoint.rsplit(":", 1)
    client = flotilla.AsyncClient([endpoint], timeout=60)
    await asyncio.gather(*(client.put(key, SMALL) for key in SMALL_KEYS))
    await asyncio.gather(*(client.put(key, LARGE) for key in LARGE_KEYS))
    print("| Python | Client | A second | Against aetcd | Client CPU for each, µs |\n|---|---|---|---|---|")
    async with aetcd.Client(host, int(port)) as theirs:
        drivers = [over_grpc(theirs), native(client)]
        for name, workers in WORKS.items():
            trials: list[list[tuple[float, float]]] = [[] for _ in drivers]
            for _ in range(rounds):
                for driver, results in zip(drivers, trials, strict=True):
                    results.append(await trial(workers, driver, seconds))
                    await client.compact(await client.put("mark", ""))
            medians = [[statistics.median(column) for column in zip(*results, strict=True)] for results in trials]
            for driver, (rate, cost) in zip(drivers, medians, strict=True):
                print(f"| {name} | {driver.name} | {rate:.0f} | {rate / max(medians[0][0], 1):.1f}x | {cost:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoint", default="127.0.0.1:2379")
    parser.add_argument("--seconds", type=float, default=2, help="how long each trial lasts")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each client at each work")
    asyncio.run(main(**vars(parser.parse_args())))
