"""One training process: loads its share of the models, checks its tuned paths, and does its part of the job."""

import gc
import itertools
import math
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftpod.errors import DraftpodError, UserError, first_line
from draftpod.model.target.shape import activation_precision
from draftpod.model.target.weights import DTYPES, embedding_and_head, load_model
from draftpod.train.dataset.batches import Batch, Pack, batches
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.dataset.prefetch import prefetch
from draftpod.train.drafter.attention import tile_candidates
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.cross_entropy import Fp8Head
from draftpod.train.drafter.forward_backward import DrafterStep
from draftpod.train.drafter.model import Drafter
from draftpod.train.ops.utils import is_out_of_gpu_memory
from draftpod.train.protocol.events import Failed, Timed
from draftpod.train.protocol.job import Fp8RefusedError, WorkerJob
from draftpod.train.target.kernels import installed_kernels
from draftpod.train.target.pipeline_stage import Stage
from draftpod.train.target.probs import TargetDistribution
from draftpod.train.target.reference import PlainTarget, TargetForward
from draftpod.train.worker.calibration import calibrate
from draftpod.train.worker.checkpoint_io import load_weights
from draftpod.train.worker.distributed import DistContext
from draftpod.train.worker.loop import TrainLoop
from draftpod.train.worker.parity_check import ParityCheck
from draftpod.train.worker.state_ring import receive_states, send_states

PREFETCH_DEPTH = 4
BATCHES_TO_A_FULL_ONE = 4  # an epoch's short last step may stand between two evaluations


class Worker:
    """One rank of a job. It runs the target, the drafter, or both in turn."""

    def __init__(self, job: WorkerJob) -> None:
        torch.set_num_threads(job.plan.host.threads)
        self.dist = DistContext(job)
        self.job = self.dist.job
        self.corpus = Corpus(job.corpus)
        self.dtype = DTYPES[activation_precision(job.plan.precision)]
        self.state_width = len(job.plan.target_layer_ids) * job.drafter.hidden_size
        self.parity_check = ParityCheck(
            job.report, job.plan.precision == "fp8", job.random_weights, job.plan.target_group_size
        )

    def run(self) -> None:
        if self.job.task == "calibrate_target":
            target = self._checked_target(self._load_stage(), self._largest_first_pack())
            self.job.report(calibrate(target, self._first_batch().packs, self.dist.device))
        elif self.job.task == "calibrate_drafter":
            self.job.report(self._calibrate_drafter())
        elif self.dist.role.drafter:
            self._run_drafter()
        else:
            self._run_target()
        self.dist.close()

    def _run_target(self) -> None:
        """Runs the target alone, or one stage of it, and sends the states on."""
        plan = self.job.plan
        plain = self._load_stage()
        if self._stage.layers.start:
            target = self._later_stage(plain)
        else:
            target = self._checked_target(plain, self._largest_first_pack())
        slot_bytes = plan.pack_tokens * self.state_width * self.dtype.itemsize
        next_stage = self.dist.rank + 1 if self.dist.role.later_stages else None
        send_states(self._packs_of_group(), target, slot_bytes, plan.buffer_depth, self.dist.device, next_stage)

    def _later_stage(self, plain: PlainTarget) -> TargetForward:
        """Returns a target that goes on from the stage before it. It is checked on the first states that arrive."""
        stage = self._stage
        inbox = receive_states(
            self._packs_of_group(), stage.input_width, self.dtype, self.dist.device, self.dist.rank - 1
        )
        checked: TargetForward | None = None

        def forward(pack: Pack) -> Tensor:
            nonlocal checked
            received = next(inbox)
            resumed = stage.resumed(pack, received)
            checked = checked or self._checked_target(plain, resumed)
            return stage.with_earlier_taps(received, checked(resumed))

        return forward

    def _run_drafter(self) -> None:
        """Trains or evaluates the drafter, on states from this process's own target or from another's."""
        job = self.job
        packs = (pack for pack in self._packs() if pack.drafter_rank == self.dist.rank)
        first_batches = list(itertools.islice(self._batches(), BATCHES_TO_A_FULL_ONE))
        first_packs = (pack for batch in first_batches for pack in batch.packs)
        first_pack = next((pack for pack in first_packs if pack.drafter_rank == self.dist.rank), None)

        states: Iterator[Tensor]
        if self.dist.role.target and first_batches:
            model = self._load_target(layers=job.plan.target_layer_ids[-1] + 1)
            plain = PlainTarget(model, job.plan.target_layer_ids)
            states = map(self._checked_target(plain, self._largest_first_pack()), packs)
            del plain
        else:
            model = self._load_target(layers=0)
            states = receive_states(packs, self.state_width, self.dtype, self.dist.device)
        embedding, head = embedding_and_head(model)
        target = TargetDistribution.from_model(model, job.sampling)
        del model

        drafter_step = replace(self._plain_drafter_step(embedding, head), logit_softcap=target.logit_softcap)
        if first_pack is not None:
            first_states = [next(states)]
            drafter_step = self._checked_drafter_step(drafter_step, first_pack, first_states[0])
            states = itertools.chain(map(first_states.pop, [0]), states)  # popped, so that its memory is freed
        states = map(self._after_marking_progress, states)

        loop = TrainLoop(self.dist, drafter_step, target, states)
        if job.task == "evaluate":
            loop.evaluate(first_batches[0], is_final=True)
        else:
            loop.train(prefetch(self._batches(), PREFETCH_DEPTH))

    def _after_marking_progress(self, states: Tensor) -> Tensor:
        self.dist.mark_progress()
        return states

    def _calibrate_drafter(self) -> Timed:
        """Times the drafter on random states."""
        packs = self._first_batch().packs
        states = torch.randn(self.job.plan.pack_tokens, self.state_width, dtype=self.dtype, device=self.dist.device)
        plain = self._plain_drafter_step(*embedding_and_head(self._load_target(layers=0)))
        step = self._checked_drafter_step(plain, packs[0], states[: len(packs[0])].clone())
        return calibrate(lambda pack: step.forward_backward(pack, states[: len(pack)].clone()), packs, self.dist.device)

    def _load_target(self, layers: int, first_layer: int = 0) -> Any:
        job = self.job
        torch.manual_seed(job.seed)  # random weights have to be the same in every process
        with self.dist.loader_lock():
            return load_model(
                job.model, self.dtype, self.dist.device, layers, job.random_weights, first_layer, job.plan.fp8_weights
            )

    @property
    def _stage(self) -> Stage:
        """This process's layers of the target: all that are needed, unless several GPUs share them."""
        plan = self.job.plan
        layers = plan.layers_of_stage(plan.target_group_size - 1 - self.dist.role.later_stages)
        return Stage(layers, plan.target_layer_ids, self.job.drafter.hidden_size)

    def _load_stage(self) -> PlainTarget:
        stage = self._stage
        model = self._load_target(stage.layers.stop, stage.layers.start)
        model.set_output_embeddings(None)
        return PlainTarget(model, stage.own_layer_ids)

    def _checked_target(self, plain: PlainTarget, pack: Pack) -> TargetForward:
        """Returns the tuned target if the plan wants it and it passes the parity check, or else the plain one."""
        job = self.job
        evaluates_in_fp8 = job.plan.precision == "fp8" and len(self.corpus.held_out) > 0
        if not job.has_steps_left and not evaluates_in_fp8:
            return plain  # one evaluation would not pay for the compiling, but an fp8 plan has no room for bf16
        if job.plan.precision == "fp16" and not plain(pack).isfinite().all():
            raise UserError("This target's hidden states overflow in fp16. Use --precision bf16.")
        if job.plan.kernels == "plain":
            return plain
        return self.parity_check.choose_target(plain, installed_kernels(), pack)

    def _load_drafter(self, embedding: Tensor, head: Tensor) -> Drafter:
        job = self.job
        with self.dist.device:
            drafter = Drafter(job.drafter, self.dtype)
        if self.dist.is_rank0 and (job.start_shape or not job.start_from):
            drafter.initialize(job.seed, embedding, head)
        if self.dist.is_rank0 and job.start_from:
            load_weights(job.start_from, drafter, job.start_shape)
        self.dist.broadcast(list(drafter.state_dict().values()))
        return drafter

    def _plain_drafter_step(self, embedding: Tensor, head: Tensor) -> DrafterStep:
        gc.collect()  # what else was loaded with the embedding and the head
        job = self.job
        backend = Backend.plain(job.plan.chunk_anchors, job.drafter.block_size)
        return DrafterStep(self._load_drafter(embedding, head), embedding, head, backend, job.recipe)

    def _checked_drafter_step(self, plain: DrafterStep, pack: Pack, states: Tensor) -> DrafterStep:
        """Returns the tuned drafter if the plan wants it and it passes the parity check, or else the plain one."""
        plan = self.job.plan
        if plan.kernels == "plain" or not self.job.has_steps_left:
            return plain
        fp8_head = Fp8Head.quantize(plain.head) if plan.precision == "fp8" else None
        tuned = {
            name: Backend.tuned(plan.chunk_anchors, self.job.drafter.block_size, plan.pack_tokens, fp8_head, options)
            for name, options in tile_candidates(self.dist.device).items()
        }
        stride = math.ceil(len(pack.anchors) / plan.chunk_anchors)  # one chunk is enough, and the plain path is slow
        thinned = replace(pack, rows=[replace(row, anchors=row.anchors[::stride]) for row in pack.rows])
        return self.parity_check.choose_drafter(plain, tuned, thinned, states)

    def _batches(self) -> Iterator[Batch]:
        return batches(self.job, self.corpus)

    def _packs(self) -> Iterator[Pack]:
        return prefetch((pack for batch in self._batches() for pack in batch.packs), PREFETCH_DEPTH)

    def _packs_of_group(self) -> Iterator[Pack]:
        """Yields this target's packs, which are assigned to the rank of its last stage."""
        last_stage = self.dist.rank + self.dist.role.later_stages
        return (pack for pack in self._packs() if pack.target_rank == last_stage)

    def _first_batch(self) -> Batch:
        """Returns the first training step's batch, or the evaluation's if the job has no step."""
        first_two = list(itertools.islice(self._batches(), 2))
        return next((batch for batch in first_two if not batch.held_out), first_two[0])

    def _largest_first_pack(self) -> Pack:
        """Returns the first batch's fullest pack, since some kernels go wrong only at large sizes."""
        return max(self._first_batch().packs, key=len)


def main(job_file: str) -> None:
    """Runs this rank, and reports any failure to the supervisor."""
    job = WorkerJob.model_validate_json(Path(job_file).read_bytes())
    name = f"Training process {os.environ.get('RANK', 0)}"
    try:
        Worker(job).run()
    except DraftpodError as error:
        fp8_refused = isinstance(error, Fp8RefusedError)
        job.report(Failed(message=str(error), exit_code=error.exit_code, fp8_refused=fp8_refused))
    except Exception as error:
        is_oom = is_out_of_gpu_memory(error)
        cause = "ran out of GPU memory." if is_oom else f"failed: {type(error).__name__}: {first_line(error)}"
        job.report(Failed(message=f"{name} {cause}", out_of_gpu_memory=is_oom, trace=traceback.format_exc()))
    else:
        return
    os._exit(1)  # an orderly exit would wait for threads that are waiting for other processes


if __name__ == "__main__":
    main(sys.argv[1])
