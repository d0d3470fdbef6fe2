"""Keeps the target's states of each row in a folder, for the next training on the same rows."""

import fcntl
import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftpod.train.dataset.batches import AnchoredRow, Pack, anchor_everywhere
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.target.reference import TargetForward

WRITER_THREADS = 8


class StoredStates:
    """Stands in for a target, which it runs once over the job's rows that the folder lacks."""

    def __init__(
        self, folder: Path, target: TargetForward, job: WorkerJob, device: torch.device, rows_at_once: int = 1
    ) -> None:
        self._folder = folder / "-".join(map(str, job.plan.target_layer_ids))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._device = device
        corpus = Corpus(job.corpus)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the trainings beside this one need the same rows
            rows = (anchor_everywhere(corpus[index]) for index in [*corpus.held_out, *corpus.training])
            missing = {self._path(row): row for row in rows if not self._path(row).exists()}
            self._store(sorted(missing.values(), key=len), target, rows_at_once)

    def __call__(self, pack: Pack) -> Tensor:
        rows = [load_file(self._path(row))["states"] for row in pack.rows]
        if self._device.type == "cuda":  # pinned, so that the copy does not wait for the step before
            rows = [row.pin_memory().to(self._device, non_blocking=True) for row in rows]
        return torch.cat(rows)

    def _store(self, rows: list[AnchoredRow], target: TargetForward, rows_at_once: int) -> None:
        def write(row: AnchoredRow, states: Tensor) -> None:
            partial = self._path(row).with_suffix(".partial")
            save_file({"states": states}, partial)
            partial.rename(self._path(row))

        with ThreadPoolExecutor(WRITER_THREADS) as pool:
            for start in range(0, len(rows), rows_at_once):
                pack = Pack(rows[start : start + rows_at_once])
                states = target(pack).cpu()
                list(pool.map(write, pack.rows, (states[first:end] for first, end in itertools.pairwise(pack.bounds))))

    def _path(self, row: AnchoredRow) -> Path:
        return self._folder / f"{hashlib.sha256(row.example.tokens.tobytes()).hexdigest()[:32]}.safetensors"
