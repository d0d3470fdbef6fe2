"""The rate under a constant load, on a clock that the test moves."""

import asyncio
import heapq
import itertools
from types import SimpleNamespace

import pytest

from draftpod.generate.engines import load
from draftpod.generate.engines.sglang_client import SglangAnswer


class SimulatedServer:
    """Gives each request 10 tokens a second. A prompt's first token is the length of its answer."""

    context = 10_000

    def __init__(self, slots):
        self.now = 0.0
        self._slots = slots
        self._running = asyncio.Semaphore(slots)
        self._ending = []
        self._numbers = itertools.count()

    async def answer(self, request):
        length = min(request.prompt[0], request.max_new_tokens)
        ended = asyncio.Event()
        async with self._running:
            heapq.heappush(self._ending, (self.now + length / 10, next(self._numbers), ended))
            await ended.wait()
        return SglangAnswer([5] * length, "stop", verify_passes=length // 2)

    async def max_running_requests(self):
        return self._slots

    async def abort_all(self):
        pass

    async def keep_time(self):
        while True:
            for _ in range(10):
                await asyncio.sleep(0)
            if self._ending:
                self.now, _, ended = heapq.heappop(self._ending)
                ended.set()


class CompilingServer(SimulatedServer):
    """Stalls at the first prompt whose length is a multiple of 16, as Triton's kernels do."""

    has_compiled = False

    async def answer(self, request):
        if len(request.prompt) % 16 == 0 and not self.has_compiled:
            self.has_compiled = True
            self.now += 3
        return await super().answer(request)


def measured(monkeypatch, prompts, streams, slots, kind=SimulatedServer):
    server = kind(slots)
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: server.now))

    async def measure():
        clock = asyncio.create_task(server.keep_time())
        result = await load.measure_load(server, prompts, streams, seconds=5, max_new_tokens=4096)
        clock.cancel()
        return result

    return asyncio.run(measure())


def test_one_long_answer_among_short_ones_leaves_no_idle_tail_in_the_rate(monkeypatch):
    result = measured(monkeypatch, [[20]] * 9 + [[1000]], streams=8, slots=48)
    assert result.tokens_per_second == pytest.approx(8 * 10)
    assert result.tokens > 1000 and result.tokens == 2 * result.verify_passes


def test_requests_beyond_those_that_the_server_runs_do_not_raise_its_rate(monkeypatch):
    assert measured(monkeypatch, [[1000]], streams=32, slots=11).tokens_per_second == pytest.approx(11 * 10)


def test_a_kernel_that_a_later_prompt_first_needs_does_not_lower_the_rate(monkeypatch):
    prompts = [[5] * length for length in range(10, 100)]
    assert measured(monkeypatch, prompts, 1, 48, CompilingServer).tokens_per_second == pytest.approx(10)
