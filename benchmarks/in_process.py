"""Makes this process its own training worker, for benchmarks that start many short trainings."""

import os
from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from draftpod.console import say
from draftpod.machine.hardware import Machine
from draftpod.train.dataset.batches import Batch, Pack
from draftpod.train.protocol.events import Event, EventReader, Noted
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.supervisor import attempts
from draftpod.train.target.reference import PlainTarget
from draftpod.train.worker.loop import TrainLoop
from draftpod.train.worker.main import Worker
from draftpod.workspace import Workspace


def train_in_this_process() -> None:
    """From now on, trainings run here, and skip the host's checks."""
    patch.object(attempts, "launch_workers", lambda *arguments: closing(_events(*arguments))).start()
    patch.object(Workspace, "check_host").start()
    patch.object(PlainTarget, "__call__", _padded_forward).start()
    torch.set_num_threads(1)
    patch.object(torch, "set_num_threads").start()


def interrupted_after(step: int) -> AbstractContextManager[Any]:
    """Returns a patch under which training stores a checkpoint after this step, evaluates it, and is interrupted."""
    take_step = TrainLoop._step

    def step_or_stop(loop: TrainLoop, batch: Batch, *rest: Any) -> None:
        if batch.step == step:
            raise InterruptedError
        take_step(loop, batch, *rest)
        if batch.step + 1 == step:
            loop._job.save_request.touch()

    return patch.object(TrainLoop, "_step", step_or_stop)


def _events(job: WorkerJob, machine: Machine, variables: Mapping[str, str]) -> Generator[Event]:
    os.environ.update(machine.visible_devices_env(job.plan.arrangement.gpus if job.plan.device == "cuda" else ()))
    reader = EventReader(job.folder)
    has_ended = False
    with suppress(InterruptedError):
        Worker(job).run()
        has_ended = True
    for event in reader.new_events():
        if isinstance(event, Noted):
            say(event.topic, event.text, event.reason)
        else:
            yield event
    if not has_ended:
        raise KeyboardInterrupt


@torch.no_grad()
def _padded_forward(target: PlainTarget, pack: Pack) -> Tensor:
    """Runs a pack's rows as one batch. A small target is bound by launches, and no row sees the padding after it."""
    rows = [torch.tensor(row.example.tokens, dtype=torch.long) for row in pack.rows]
    tokens = pad_sequence(rows, batch_first=True).to(target.model.device)
    states = target.model.base_model(tokens, output_hidden_states=True, use_cache=False).hidden_states
    tapped = torch.cat([states[layer + 1] for layer in target.target_layer_ids], dim=-1)
    return torch.cat([tapped[index, : len(row)] for index, row in enumerate(rows)])
