"""Adds to one key from 64 workers, threads and coroutines, until its input ends, and prints the number of calls.

Its arguments are the endpoints. The fault run checks the sum.
"""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from flotilla import AsyncClient, Client

WORKERS_OF_EACH_KIND = 32
TIMEOUT = 60


async def main() -> None:
    blocking, asynchronous = Client(sys.argv[1:], timeout=TIMEOUT), AsyncClient(sys.argv[1:], timeout=TIMEOUT)
    over = threading.Event()

    def thread() -> int:
        calls = 0
        while not over.is_set():
            blocking.add("counter")
            calls += 1
        return calls

    async def coroutine() -> int:
        calls = 0
        while not over.is_set():
            await asynchronous.add("counter")
            calls += 1
        return calls

    with ThreadPoolExecutor(WORKERS_OF_EACH_KIND + 1) as pool:
        pool.submit(sys.stdin.read).add_done_callback(lambda _: over.set())
        threads = [asyncio.wrap_future(pool.submit(thread)) for _ in range(WORKERS_OF_EACH_KIND)]
        print(sum(await asyncio.gather(*threads, *(coroutine() for _ in range(WORKERS_OF_EACH_KIND)))))


if __name__ == "__main__":
    asyncio.run(main())
