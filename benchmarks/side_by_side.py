"""Several small trainings on one card, each in a process that loads torch once and compiles nothing."""

import argparse
import multiprocessing.pool
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from draftpod.data.parts import SCHEMA, counted_parts, parquet_bytes, read_parts
from draftpod.machine.probe import probe
from draftpod.model.files import find_model
from draftpod.run import paths
from draftpod.run.completion import Generated, Trained
from draftpod.run.growth import store_growth
from draftpod.run.journal import unique_name
from draftpod.run.record import Run
from draftpod.settings import Settings
from draftpod.train import stage
from draftpod.train.supervisor.evaluate import evaluate

TRAINING = {"draft_layers": 3, "block_size": 8, "anchors": 32, "batch_size": 16, "epochs": 2, "kernels": "plain"}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="The target's folder.")
    parser.add_argument("answers", help="A run that holds its answers.")
    parser.add_argument("folder", type=Path, help="A new folder, for the runs and their logs.")
    parser.add_argument("--training", type=yaml.safe_load, default={}, help=f"YAML settings, over {TRAINING}.")
    return parser


def worker_pool(processes: int, folder: Path) -> multiprocessing.pool.Pool:
    """Starts all processes at once, so that they import torch together."""
    folder.mkdir(parents=True)
    return multiprocessing.get_context("spawn").Pool(processes, _prepare_process, (folder,))


def _prepare_process(folder: Path) -> None:
    from benchmarks.in_process import train_in_this_process  # which imports torch

    with (folder / f"process-{os.getpid()}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    train_in_this_process()


def read_answers(url: str) -> pa.Table:
    """Returns a run's rows, in an order that has nothing to do with when each was finished."""
    run = Run(url)
    return pa.concat_tables(read_parts(run.store, counted_parts(run))).sort_by("id")


def add_answers(options: argparse.Namespace, name: str, rows: pa.Table) -> Run:
    """Stores rows in the run of this name as if it had generated them. One that has some already grows."""
    run = Run(str(options.folder / name))
    if run.exists:
        run.grow("generate", input=f"{len(rows)} more rows")
        store_growth(run)
    else:
        run.record.model = find_model(options.model).record
        run.record.generate = Run(options.answers).record.generate
        run.save()
    run.store.write(paths.part(f"{unique_name()}.parquet"), parquet_bytes(rows.cast(SCHEMA)))
    count = len(rows)
    run.write(paths.GENERATED, Generated(prompts=count, generated=count, rejected={}, rows=count, cut_rows=0, tokens=0))
    return run


def train(options: argparse.Namespace, name: str, **settings: Any) -> Trained:
    given = Settings(**TRAINING | {"quality_gate": "report"} | options.training | settings)
    return stage.train(Run(str(options.folder / name)), given, probe(), after_export=lambda *_: None)


def acceptance(options: argparse.Namespace, drafter: str, rows: str) -> float:
    """Measures the drafter of one run on all rows of another."""
    settings = Settings(drafter=str(options.folder / drafter))
    return evaluate(Run(str(options.folder / rows)), settings, probe(), conversations=10**9).acceptance_length


def started(pool: multiprocessing.pool.Pool, work: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Starts the work, and returns a function that waits for its result."""
    return pool.apply_async(work, arguments).get
