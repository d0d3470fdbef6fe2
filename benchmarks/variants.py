"""`draftpod train` with one change to the paper's recipe at a time, in one process.

python -m benchmarks.variants [--states FOLDER] VARIANT RUN [SETTINGS]
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch

from benchmarks.stored_states import StoredStates
from draftpod.cli import main as cli
from draftpod.machine.hardware import Machine
from draftpod.settings.recipes import RECIPES
from draftpod.train.dataset.batches import Pack
from draftpod.train.protocol.events import EventReader, Noted
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.supervisor import attempts
from draftpod.train.target.reference import PlainTarget, TargetForward
from draftpod.train.worker.main import Worker

PAPER = RECIPES["paper"]
DRAFTPOD = RECIPES["draftpod"]
VARIANTS = {
    "paper": PAPER,
    "muon": replace(PAPER, use_muon=True, peak_lr=DRAFTPOD.peak_lr),
    "d-pace": replace(PAPER, use_dpace=True),
    "tuning": replace(
        PAPER, lr_schedule=DRAFTPOD.lr_schedule, lr_multipliers=DRAFTPOD.lr_multipliers, beta2=DRAFTPOD.beta2
    ),
    "dflash2": replace(PAPER, dflash2=True),
    "soft-labels": replace(PAPER, soft_labels=DRAFTPOD.soft_labels),
    "hard-labels": replace(DRAFTPOD, soft_labels=None),
    "draftpod": DRAFTPOD,
    "draftpod-2": RECIPES["draftpod-2"],
}


def train(name: str, run: Path, *settings: str, states: Path | None = None, log: TextIO | None = None) -> float:
    """Returns the acceptance length."""
    remembering = ["--states", str(states)] if states else []
    command = [sys.executable, "-m", "benchmarks.variants", *remembering, name, str(run), *settings, "--json"]
    return float(json.loads(subprocess.check_output(command, stderr=log))["acceptance_length"])


def steps_of(run: Path) -> list[dict[str, Any]]:
    events = (json.loads(line) for path in sorted(run.glob("metrics/*")) for line in path.read_text().splitlines())
    return [event for event in events if event["kind"] == "stepped"]


@contextmanager
def _training_as(name: str, states: Path | None) -> Iterator[None]:
    class Remembering(Worker):
        def _checked_target(self, plain: PlainTarget, pack: Pack) -> TargetForward:
            target = super()._checked_target(plain, pack)
            return StoredStates(states, target, self.job, self.dist.device) if states else target

    def launch_workers(job: WorkerJob, machine: Machine, variables: Mapping[str, str]) -> object:
        os.environ.update(machine.visible_devices_env(job.plan.arrangement.gpus if job.plan.device == "cuda" else ()))
        os.environ.update(variables)
        inbox = EventReader(job.folder)
        Remembering(job).run()
        events = list(inbox.new_events())
        if failed := [one for one in events if isinstance(one, Noted) and one.text.startswith("not ")]:
            sys.exit(f"A tuned path gave way to the plain one, whose times would mislead: {failed}")
        return nullcontext(iter(events))

    with patch.dict(RECIPES, draftpod=VARIANTS[name]), patch.object(attempts, "launch_workers", launch_workers):
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=Path, help="Keeps the target's states of each row, for the next variant.")
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with _training_as(options.variant, options.states):
        return cli.main(["train", "--recipe", "draftpod", *options.arguments])


if __name__ == "__main__":
    sys.exit(main())
