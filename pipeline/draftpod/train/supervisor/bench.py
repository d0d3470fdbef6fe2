"""Times the real training step, optimizer included, on rows of random tokens."""

import itertools
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa

from draftpod.console import counted, say
from draftpod.errors import UserError
from draftpod.machine.cluster import Cluster
from draftpod.machine.hardware import Machine
from draftpod.measurements import check_rate
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import find_model
from draftpod.model.target.trainable import trainable_target
from draftpod.plan.rates import flops_per_token
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.workload import TYPICAL_ROW, TYPICAL_TOKENS, Workload
from draftpod.settings import Frozen, RecipeSettings, Settings
from draftpod.settings.recipes import RECIPES
from draftpod.train.dataset.batches import batches
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.protocol.events import Profiled
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.supervisor.attempts import Attempts
from draftpod.train.supervisor.timing import time_steps, tokens_per_second
from draftpod.workspace import open_workspace

ZIPF_EXPONENT = 1.25  # 32 rows of 2,048 then have about 8,000 different tokens


class TrainSpeed(Frozen):
    """What `bench train` reports."""

    tokens_per_second: float
    """Row tokens, never padding or drafted slots."""
    matmul_flops: float
    """The work in those tokens, each second."""
    step_seconds: list[float]
    peak_bytes: int
    profile: Profiled | None
    plan: TrainPlan


def bench_training(settings: Settings, machine: Machine) -> TrainSpeed:
    """Times --steps steps after the warm-up, and profiles one more if asked to."""
    model = find_model(settings.model, settings.revision)
    target = trainable_target(model)
    drafter = DrafterShape.for_target(target, settings, mask_token=target.vocab_size - 1)
    steps = settings.steps + 1 if settings.profile else settings.steps
    longest = settings.row_tokens
    shortest = min(settings.shortest_row or longest, longest)
    length = f"{shortest:,} to {longest:,}" if shortest < longest else f"{longest:,}"
    batch_size = settings.rows_per_step(TYPICAL_TOKENS / TYPICAL_ROW)
    settings = settings.replace(batch_size=batch_size)
    share = RECIPES[settings.recipe].anchored_share
    anchors = f"{settings.anchors} anchors a row" if settings.anchors else f"anchors at {share:.1%} of an answer"
    say("step", f"{counted(batch_size, 'row')} of {length} tokens", f"{anchors}, blocks of {drafter.block_size}")
    with open_workspace(machine, settings, model, 0, needs_weights=not settings.random_weights) as workspace:
        lengths = np.geomspace(shortest, longest, (1 + steps) * batch_size).round().astype(int)
        corpus = random_corpus(workspace.scratch / "corpus", lengths.tolist(), target.vocab_size)
        workload = replace(corpus.workload(target, drafter, settings), tokens=TYPICAL_TOKENS)
        attempts = Attempts(workspace, workload, Cluster())
        if settings.profile and attempts.plan.device == "cpu":
            raise UserError("--profile shows where a GPU's time goes, and there is no GPU.")

        def job(plan: TrainPlan, total_steps: int) -> WorkerJob:
            return WorkerJob(
                folder=workspace.scratch,
                model=workspace.model_folder(),
                corpus=corpus.folder,
                drafter=drafter,
                settings=settings.subset(RecipeSettings),
                soft_labels=workload.has_soft_labels,
                seed=settings.seed,
                plan=plan,
                total_steps=total_steps,
                random_weights=settings.random_weights,
                profile_last_step=settings.profile,
            )

        done, profile = time_steps(attempts, job, steps)
    timed = done[: settings.steps]
    rate = tokens_per_second(timed)
    check_rate(rate, TYPICAL_TOKENS * settings.epochs, settings)
    plan = attempts.plan
    timed_workload = _timed_workload(job(plan, plan.warm_up_steps + settings.steps), corpus, workload)
    return TrainSpeed(
        tokens_per_second=rate,
        matmul_flops=rate * sum(flops_per_token(timed_workload)),
        step_seconds=[step.seconds for step in timed],
        peak_bytes=done[-1].peak_bytes,
        profile=profile,
        plan=plan,
    )


def _timed_workload(job: WorkerJob, corpus: Corpus, whole: Workload) -> Workload:
    """Describes the steps after the warm-up. Where rows differ in length, they are unlike the whole corpus."""
    timed = itertools.islice(batches(job, corpus), job.plan.warm_up_steps, None)
    rows = [row for batch in timed for pack in batch.packs for row in pack.rows]
    return replace(whole, mean_row=fmean(map(len, rows)), mean_anchors=fmean(len(row.anchors) for row in rows))


def random_corpus(folder: Path, lengths: list[int], vocab_size: int) -> Corpus:
    """Builds rows of random tokens. These are as unevenly frequent as those of text, so that a shortlist holds them."""
    rng = np.random.default_rng(0)
    columns = {
        "id": list(map(str, range(len(lengths)))),
        "turn": [0] * len(lengths),
        "prompt_length": [length // 8 for length in lengths],
        "input_ids": [(rng.zipf(ZIPF_EXPONENT, length) % vocab_size).astype(np.int32) for length in lengths],
    }
    return Corpus.build(folder, [pa.table(columns)], vocab_size, max(lengths), holdout=0)[0]
