"""`draftpod train` or `eval` for a small target, with the same arithmetic in a fraction of the time.

    python -m benchmarks.quick STATES COMMAND [SETTINGS]

The target's states are kept in the folder STATES, steps are replayed as CUDA graphs, and only the last is evaluated.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.cuda_graphs import GraphedLoop
from benchmarks.in_process import train_in_this_process
from benchmarks.stored_states import StoredStates
from draftpod.cli import main as cli
from draftpod.train.dataset.batches import Pack
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.target.reference import PlainTarget, TargetForward
from draftpod.train.worker import main as worker

TARGET_BATCH_SIZE = 128


def train_quickly(states: Path) -> None:
    """From now on, trainings run in this process, in that way."""

    def stored_target(self: worker.Worker, plain: PlainTarget, _: Pack) -> TargetForward:
        return StoredStates(states, plain, self.job, self.dist.device, TARGET_BATCH_SIZE)

    train_in_this_process()
    patch.object(worker.Worker, "_checked_target", stored_target).start()
    patch.object(worker, "TrainLoop", GraphedLoop).start()
    patch.object(WorkerJob, "evaluates_after", lambda job, step: step == job.total_steps).start()
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured


if __name__ == "__main__":
    train_quickly(Path(sys.argv[1]))
    sys.exit(cli.main(sys.argv[2:]))
