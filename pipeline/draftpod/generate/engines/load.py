"""Measures servers under a constant load of real prompts, several servers at once."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from draftpod.generate.engines.base import Request
from draftpod.generate.engines.sglang_client import SglangAnswer, SglangEngine
from draftpod.machine.hardware import Gpus

MAX_ANSWER_TOKENS = 1024  # a measurement lasts until its longest answer has ended
WARM_UP_TOKENS = range(2, 18)
EXTRA_WARM_UP_REQUESTS = 32
Item = TypeVar("Item")


@dataclass(frozen=True)
class LoadResult:
    tokens_per_second: float
    requests: int
    tokens: int
    verify_passes: int
    """0 without speculation."""


async def measure_load(
    engine: SglangEngine, prompts: Sequence[list[int]], streams: int, seconds: float, max_new_tokens: int
) -> LoadResult:
    """Keep `streams` requests in flight, and measure those that are sent within `seconds`.

    Later requests hold the load until the last measured one has ended. So by Little's law, the rate is the streams
    times the measured tokens over their latency, with no bias towards short answers and no idle tail.
    """
    # A queue adds nothing to the rate, and the first requests would skip it and make the latency look too short.
    streams = min(streams, await engine.max_running_requests())

    def request(prompt: list[int], limit: int) -> Request:
        return Request(prompt, min(limit, max_new_tokens, engine.context - len(prompt)), seed=(0,))

    queue = itertools.cycle(prompts)
    warm_up_limits = itertools.islice(itertools.cycle(WARM_UP_TOKENS), streams + EXTRA_WARM_UP_REQUESTS)

    async def warm_up() -> None:
        """Send short answers that end at different times: a server compiles kernels for each new length and batch."""
        for limit in warm_up_limits:
            await engine.answer(request(next(queue), limit))

    await run_together(warm_up() for _ in range(streams))
    measured: list[tuple[SglangAnswer, float]] = []
    deadline = time.monotonic() + seconds
    streams_measuring = streams

    async def stream() -> None:
        nonlocal streams_measuring
        while True:
            began = time.monotonic()
            answer = await engine.answer(request(next(queue), MAX_ANSWER_TOKENS))
            measured.append((answer, time.monotonic() - began))
            if time.monotonic() >= deadline:
                break
        streams_measuring -= 1
        while streams_measuring:
            await engine.answer(request(next(queue), MAX_ANSWER_TOKENS))

    await run_until_first_ends(stream() for _ in range(streams))
    await engine.abort_all()
    tokens = sum(len(answer.ids) for answer, _ in measured)
    return LoadResult(
        tokens_per_second=streams * tokens / sum(latency for _, latency in measured),
        requests=len(measured),
        tokens=tokens,
        verify_passes=sum(answer.verify_passes for answer, _ in measured),
    )


async def spread_over_gpus(
    groups: Sequence[Gpus], items: Iterable[Item], work: Callable[[Item, Gpus], Awaitable[None]]
) -> None:
    """Work through the items in order, each on the next GPU group that is free."""
    queue = iter(items)

    async def worker(gpus: Gpus) -> None:
        for item in queue:
            await work(item, gpus)

    await run_together(map(worker, groups))


async def run_together(coroutines: Iterable[Coroutine[None, None, Item]]) -> list[Item]:
    """Await them all. The first failure cancels the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def run_until_first_ends(coroutines: Iterable[Coroutine[None, None, None]]) -> None:
    """Await the first to return or fail, and cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
