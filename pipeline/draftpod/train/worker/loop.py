"""The training loop of a drafter process. The layouts differ only in where `states` come from."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from draftpod.train.dataset.batches import Batch, Pack
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.forward_backward import DrafterStep
from draftpod.train.protocol.acceptance import Acceptance, replay
from draftpod.train.protocol.events import Evaluated, Event, Exported, Finished, Ready, Saved
from draftpod.train.protocol.job import MAX_WAITING_EXPORTS
from draftpod.train.recipe import learning_rate
from draftpod.train.target.probs import TargetDistribution
from draftpod.train.worker.checkpoint_io import export_weights, load_optimizer, round_as_served, save_checkpoint
from draftpod.train.worker.distributed import DistContext
from draftpod.train.worker.evaluation import accept_probs
from draftpod.train.worker.metrics import StepReporter
from draftpod.train.worker.optimizer import Optimizer
from draftpod.train.worker.profiler import profiling


class TrainLoop:
    """Steps, evaluates, exports and saves. `states` yields the target's states for each pack of this process."""

    def __init__(
        self, dist: DistContext, drafter_step: DrafterStep, target: TargetDistribution, states: Iterator[Tensor]
    ) -> None:
        self._job = dist.job
        self._dist = dist
        self._drafter_step = drafter_step
        self._drafter = drafter_step.drafter
        self._target = target
        self._states = states
        self._reporter = StepReporter(self._report, dist.device, self._job.plan.precision)
        self._best_acceptance = self._job.acceptance_to_beat

    def train(self, batches: Iterable[Batch]) -> None:
        job = self._job
        from_scratch = self._dist.broadcast_flag(job.start_from is None)  # only the first node knows
        optimizer = Optimizer(self._drafter, self._dist, self._drafter_step.recipe, from_scratch)
        if job.first_step:
            load_optimizer(job.start_from if self._dist.is_rank0 else None, optimizer)
        self._report(Ready(first_step=job.first_step, total_steps=job.total_steps))
        self._reporter.restart_clock()
        has_evaluated = False
        for batch in batches:
            if batch.held_out:
                with self._pause():
                    self._export_if_best(self.evaluate(batch, is_final=batch.step == job.total_steps))
                has_evaluated = True
                continue
            if job.profile_last_step and batch.step + 1 == job.total_steps and self._dist.is_rank0:
                with self._pause(), profiling(job, self._dist.device):
                    self._step(batch, optimizer)
            else:
                self._step(batch, optimizer)
            if batch.step + 1 == job.first_export_step and not job.settings.holdout:  # no evaluation will export it
                with self._pause():
                    self._export(batch.step + 1, None)
            self._save_if_requested(batch.step + 1, optimizer)
        with self._pause():
            if not has_evaluated:
                self._export(job.total_steps, None)
            self._report(Finished(skipped_steps=optimizer.counters.skips))

    def evaluate(self, batch: Batch, is_final: bool) -> Evaluated:
        """Measures and reports the acceptance length. If `is_final`, it first rounds the weights as an export does.

        It always uses the plain backend, so that the figure does not rest on the code that did the training, and one
        row at a time, so that it does not depend on the packing.
        """
        job = self._job
        if is_final:
            round_as_served(self._drafter)
        plain = replace(self._drafter_step, backend=Backend.plain(job.plan.chunk_anchors, job.drafter.block_size))
        rows = sorted((row for pack in batch.packs for row in pack.rows), key=lambda row: row.example.key)
        index_of = {row.example.key: index for index, row in enumerate(rows)}
        replays = torch.zeros(len(rows), 1 + job.drafter.block_size, dtype=torch.float64)
        for pack in self._own_packs(batch):
            states = next(self._states)
            for row, (start, end) in zip(pack.rows, itertools.pairwise(pack.bounds), strict=True):
                probs = accept_probs(plain, self._target, row, states[start:end])
                replays[index_of[row.example.key]] = torch.from_numpy(replay(row.answer_ends, probs))
            del states
        replays = replays.to(self._dist.device)
        self._dist.all_reduce([replays])
        evaluation = Evaluated(
            **Acceptance.from_replays(replays.cpu().numpy()).model_dump(),
            step=batch.step,
            as_served=is_final and job.plan.target_as_served,
            sampling=job.sampling,
        )
        self._report(evaluation)
        return evaluation

    def _step(self, batch: Batch, optimizer: Optimizer) -> None:
        loss_sum = torch.zeros((), device=self._dist.device)
        packs = self._own_packs(batch)
        for pack in packs:
            states = next(self._states)
            self._dist.wait_for_transfers()  # of the last step's weights, which the target did not need
            before_last_chunk = optimizer.start_last_backward if pack is packs[-1] else None
            loss_sum += self._drafter_step.forward_backward(pack, states, optimizer.loss_scale, before_last_chunk)
            del states
        lr = self._learning_rate(batch.step)
        stats = optimizer.step(loss_sum, batch.loss_weight, lr)
        self._reporter.add(stats, batch.step + 1, lr, tokens=sum(map(len, batch.packs)))

    def _learning_rate(self, step: int) -> float:
        """Follows the recipe's schedule or, in a wind-down, a straight line from there to zero."""
        job = self._job
        scheduled_steps = (job.planned_steps or job.total_steps) - job.warm_up_from
        if job.wind_down_from is None or step < job.wind_down_from:
            return learning_rate(job.settings, step - job.warm_up_from, scheduled_steps)
        start = learning_rate(job.settings, job.wind_down_from - job.warm_up_from, scheduled_steps)
        return start * (job.total_steps - step) / (job.total_steps - job.wind_down_from + 1)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Waits for the last step to end, and keeps the time inside the block out of the next step's."""
        self._dist.wait_for_transfers()
        self._reporter.flush()
        yield
        self._reporter.flush()
        self._reporter.restart_clock()

    def _export_if_best(self, evaluation: Evaluated) -> None:
        """Exports weights that measure best so far. A drafter that the run started from competes; a random one not."""
        job = self._job
        # The supervisor removes an export once it is in the store. In an outage, they would fill the disk.
        waiting_exports = len(list(job.folder.glob("export-*")))
        if evaluation.step < job.total_steps and waiting_exports >= MAX_WAITING_EXPORTS:
            return
        is_trained = evaluation.step > 0 or job.start_from is not None
        if is_trained and evaluation.acceptance_length >= self._best_acceptance:
            self._best_acceptance = evaluation.acceptance_length
            self._export(evaluation.step, evaluation)

    def _export(self, step: int, evaluation: Evaluated | None) -> None:
        if self._dist.is_rank0 and self._job.saves:
            weights = self._job.folder / f"export-{step}.safetensors"
            export_weights(weights, self._drafter)
            self._report(Exported(step=step, weights=weights, evaluation=evaluation))

    def _save_if_requested(self, steps_done: int, optimizer: Optimizer) -> None:
        """Writes a checkpoint when the supervisor has asked for one, and after the last step."""
        job = self._job
        if not job.saves:
            return
        is_requested = self._dist.is_rank0 and job.save_request.exists()
        if is_requested:
            job.save_request.unlink()
        if self._dist.broadcast_flag(is_requested) or steps_done == job.total_steps:
            folder = job.folder / f"checkpoint-{steps_done}" if self._dist.is_rank0 else None
            with self._pause():
                save_checkpoint(folder, self._drafter, optimizer)
            if folder:
                self._report(Saved(step=steps_done, folder=folder))

    def _own_packs(self, batch: Batch) -> list[Pack]:
        return [pack for pack in batch.packs if pack.drafter_rank == self._dist.rank]

    def _report(self, event: Event) -> None:
        if self._dist.is_local_rank0:
            self._job.report(event)
