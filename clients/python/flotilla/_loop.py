"""Awaits a native task on the running event loop."""

import asyncio
import itertools
import weakref
from typing import TypeVar

from ._native import Doorbell, Task

T = TypeVar("T")


class _Waiters:
    """One for each event loop, which alone keeps it alive, as a reader."""

    def __init__(self) -> None:
        self.doorbell = Doorbell()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for ticket in self.doorbell.take_tickets():
            future = self.futures.pop(ticket, None)
            if future is not None and not future.done():
                future.set_result(None)


# A loop outlives its waiters, so its id is not reused while it is listed.
_waiters_by_loop: weakref.WeakValueDictionary[int, _Waiters] = weakref.WeakValueDictionary()
_tickets = itertools.count()


async def finish(task: Task[T]) -> T:
    """The result is taken only by the awaiting coroutine, so a cancellation never loses one."""
    loop = asyncio.get_running_loop()
    waiters = _waiters_by_loop.get(id(loop))
    if waiters is None:
        waiters = _waiters_by_loop[id(loop)] = _Waiters()
        loop.add_reader(waiters.doorbell.fileno(), waiters.wake)
    ticket = next(_tickets)
    try:
        while (result := task.poll(waiters.doorbell, ticket)) is None:
            future = waiters.futures[ticket] = loop.create_future()
            await future
    except BaseException:
        waiters.futures.pop(ticket, None)
        task.cancel()
        raise
    return result[0]
