"""How fast does SGLang serve each run's drafter? Needs an idle GPU.

    python -m benchmarks.served_in_turn RUN... [--rounds 4]

The runs share a target and their held-out prompts. A server starts for each drafter and block size, and all stay up.
They take the load one at a time, over several rounds, so that a drift in the host's speed meets them all alike.
"""

import argparse
import asyncio
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from draftpod.cli.inherit import inherit_settings
from draftpod.generate.engines.load import LoadResult, measure_load, run_together
from draftpod.generate.engines.sglang_client import SglangEngine, open_session, sampling_params
from draftpod.generate.engines.sglang_server import ServerLauncher
from draftpod.machine.probe import probe
from draftpod.model.chat import Chat
from draftpod.model.pretrained_drafter import PretrainedDrafter
from draftpod.model.speculation import Speculation
from draftpod.plan.generate import server_demand
from draftpod.plan.host_resources import plan_host_resources
from draftpod.plan.reason import Reasons
from draftpod.plan.server.serving import serving_args, serving_spec
from draftpod.run import paths
from draftpod.run.record import Run
from draftpod.serve.variants import BLOCK_SIZES
from draftpod.settings import Settings
from draftpod.train.supervisor.evaluate import evaluation_inputs
from draftpod.workspace import open_workspace

SECONDS_BY_STREAMS = {1: 6, 32: 2}  # of each round. One stream takes longer to write as many answers.
KV_TOKENS = 50_000  # or each server would take the card's memory
WARM_UP_SECONDS = 2
ROUNDS = 4
GPUS = (0,)


class Load(NamedTuple):
    run: Path
    block_size: int
    streams: int


async def served_rates(runs: Sequence[Path], rounds: int = ROUNDS) -> dict[Load, float]:
    """Prints what each server makes under each load, and returns its mean tokens a second."""
    first = Run(str(runs[0]))
    settings = inherit_settings(first, Settings())
    inputs = evaluation_inputs(first, settings)
    model = inputs.models.files
    target = inputs.models.target
    params = sampling_params(inputs.sampling(), Chat(model, settings.thinking).end_tokens)
    results: dict[Load, list[LoadResult]] = {}

    async with AsyncExitStack() as stack:
        workspace = stack.enter_context(open_workspace(probe(), settings, model, inputs.rows_bytes))
        session = await stack.enter_async_context(open_session())
        host = plan_host_resources(workspace.machine, server_demand("sglang", target, (GPUS,)), settings, Reasons())

        async def start(run: Path, block_size: int) -> SglangEngine:
            shape = PretrainedDrafter.find(str(run), model, target).shape
            spec = serving_spec(target, settings, Speculation.with_drafter(shape, block_size))
            args = serving_args(workspace.machine, GPUS, spec).replace(max_total_tokens=KV_TOKENS)
            launcher = ServerLauncher(session, workspace, host, target, params, run / paths.DRAFTER)
            return await stack.enter_async_context(launcher.running(f"{run.name}-{block_size}", args, GPUS))

        servers = list(product(runs, BLOCK_SIZES))
        first_engine = await start(*servers[0])  # alone, since servers that start together corrupt a cold kernel cache
        other_engines = await run_together(start(*server) for server in servers[1:])
        engines = dict(zip(servers, [first_engine, *other_engines], strict=True))
        prompts = inputs.load_corpus(workspace.scratch).held_out_prompts()
        await _warm_up(engines.values(), prompts, settings.max_new_tokens)
        for turn, (streams, seconds), server in product(range(rounds), SECONDS_BY_STREAMS.items(), servers):
            start_at = turn * len(prompts) // rounds
            rotated = prompts[start_at:] + prompts[:start_at]
            result = await measure_load(engines[server], rotated, streams, seconds, settings.max_new_tokens)
            results.setdefault(Load(*server, streams), []).append(result)

    for load, measured in results.items():
        print(f"{load.run.name}, blocks of {load.block_size}, {load.streams} at once: {_summary(measured)}", flush=True)
    return {load: fmean(one.tokens_per_second for one in measured) for load, measured in results.items()}


async def _warm_up(engines: Collection[SglangEngine], prompts: list[list[int]], max_new_tokens: int) -> None:
    """Puts every load on every server, so that none compiles a kernel while it is measured."""
    for streams in SECONDS_BY_STREAMS:
        await run_together(
            measure_load(engine, prompts, streams, WARM_UP_SECONDS, max_new_tokens) for engine in engines
        )


def _summary(rounds: list[LoadResult]) -> str:
    rates = [one.tokens_per_second for one in rounds]
    standard_error = stdev(rates) / len(rates) ** 0.5
    acceptance = sum(one.tokens for one in rounds) / sum(one.verify_passes for one in rounds)
    answers = sum(one.requests for one in rounds)
    return f"{fmean(rates):,.0f} ± {standard_error:,.0f} tok/s, acceptance {acceptance:.3f} over {answers} answers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="At least two.")
    options = parser.parse_args()
    asyncio.run(served_rates(options.runs, options.rounds))


if __name__ == "__main__":
    main()
