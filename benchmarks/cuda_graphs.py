"""Replays training's own step as a CUDA graph. A small drafter's step is otherwise bound by launching its kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cache, partial
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from draftpod.train.dataset.batches import Batch, Pack
from draftpod.train.dataset.shortlist import Shortlist
from draftpod.train.drafter import forward_backward, head
from draftpod.train.drafter.blocks import Blocks, chunk_blocks
from draftpod.train.drafter.forward_backward import DrafterStep
from draftpod.train.ops.utils import padded, to_device
from draftpod.train.recipe import slot_weights
from draftpod.train.worker import optimizer as optimizer_module
from draftpod.train.worker.loop import TrainLoop
from draftpod.train.worker.muon import muon_update
from draftpod.train.worker.optimizer import Optimizer

# A graph has fixed shapes, so a step is padded to multiples of these. A padding block has no labels.
TOKEN_MULTIPLE = 256
BLOCK_MULTIPLE = 32
MUON_STREAMS = 8
CPU = torch.device("cpu")
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class DevicePack:
    """What the drafter reads of a pack, already on the device."""

    positions: Tensor
    blocks: Blocks
    shortlist: Shortlist | None


class OneChunkStep(DrafterStep):
    def _chunks(self, pack: Any) -> Iterator[Blocks]:
        yield pack.blocks


class GraphedLoop(TrainLoop):
    """Runs a step eagerly the first time that it has its shapes, captures it the second time, and then replays it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._inputs: dict[tuple[object, ...], Inputs] = {}
        self._graphs: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self._dist.device.type == "cuda" else None

    def _step(self, batch: Batch, optimizer: Optimizer) -> None:
        pack, *other_packs = batch.packs
        if other_packs or len(pack.anchors) > self._drafter_step.backend.chunk_anchors:
            super()._step(batch, optimizer)  # so large a step keeps the GPU busy
            return
        lr = self._learning_rate(batch.step)
        values = self._padded_inputs(pack) | {"lr": torch.tensor(lr), "loss_weight": torch.tensor(batch.loss_weight)}
        shapes = tuple(value.shape for value in values.values())
        is_new = shapes not in self._inputs
        if is_new:
            self._inputs[shapes] = {name: value.to(self._dist.device, copy=True) for name, value in values.items()}
        inputs = self._inputs[shapes]
        for name, value in values.items():
            inputs[name].copy_(value, non_blocking=True)
        step = partial(self._step_on, inputs, optimizer)
        stats = step() if is_new or self._pool is None else self._replay(shapes, step)
        self._reporter.add(stats, batch.step + 1, lr, tokens=len(pack))

    def _padded_inputs(self, pack: Pack) -> Inputs:
        (blocks,) = chunk_blocks(pack, self._drafter.shape.block_size, len(pack.anchors), CPU, in_fp8=False)
        tokens = _round_up(len(pack), TOKEN_MULTIPLE)
        count = min(_round_up(len(pack.anchors), BLOCK_MULTIPLE), self._drafter_step.backend.chunk_anchors)
        lengths = {field.name: count for field in fields(Blocks)} | {"label_positions": tokens, "label_tokens": tokens}
        inputs = {name: padded(getattr(blocks, name), length) for name, length in lengths.items()}
        inputs["positions"] = padded(torch.from_numpy(pack.positions), tokens)
        inputs["states"] = padded(next(self._states), tokens)
        if pack.shortlist:
            inputs["shortlist"] = torch.from_numpy(pack.shortlist.tokens)
            inputs["logit_bias"] = torch.from_numpy(pack.shortlist.logit_bias)
        return inputs

    def _step_on(self, inputs: dict[str, Any], optimizer: Optimizer) -> Tensor:
        blocks = Blocks(**{field.name: inputs[field.name] for field in fields(Blocks)})
        shortlist = Shortlist(inputs["shortlist"], inputs["logit_bias"]) if "shortlist" in inputs else None
        pack: Any = DevicePack(inputs["positions"], blocks, shortlist)
        step = OneChunkStep(**vars(self._drafter_step))
        with (
            patch.object(forward_backward, "slot_weights", partial(_device_slot_weights, self._dist.device)),
            patch.object(forward_backward, "to_device", lambda tensor, _: tensor),
            patch.object(head, "to_device", lambda tensor, _: tensor),
        ):
            loss_sum = step.forward_backward(pack, inputs["states"], optimizer.loss_scale)
        if self._pool is None:
            return optimizer.step(loss_sum, inputs["loss_weight"], inputs["lr"])
        return _with_parallel_muon(partial(optimizer.step, loss_sum, inputs["loss_weight"], inputs["lr"]))

    def _replay(self, shapes: tuple[object, ...], step: Callable[[], Tensor]) -> Tensor:
        if shapes not in self._graphs:
            # The reporter's thread frees pinned memory, which records an event on the stream. A capture would take it.
            self._reporter._thread.submit(lambda: None).result()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._graphs[shapes] = graph, step()
            graph.capture_end()
        graph, stats = self._graphs[shapes]
        graph.replay()
        return stats


def _with_parallel_muon(optimizer_step: Callable[[], Tensor]) -> Tensor:
    """Takes the optimizer's step with Muon on several streams, since one small matrix leaves most of a GPU idle."""
    main = torch.cuda.current_stream()
    streams = cycle(_muon_streams())
    used = set()
    in_use = []

    def update_on_next_stream(*arguments: Any) -> None:
        stream = next(streams)
        used.add(stream)
        stream.wait_stream(main)
        in_use.append(arguments)  # or the main stream would reuse their memory
        with torch.cuda.stream(stream):
            muon_update(*arguments)

    def join_and_zero_gradients(optimizer: Optimizer) -> None:
        for stream in used:
            main.wait_stream(stream)
        begin_step(optimizer)

    begin_step = Optimizer._begin_step
    with (
        patch.object(optimizer_module, "muon_update", update_on_next_stream),
        patch.object(Optimizer, "_begin_step", join_and_zero_gradients),
    ):
        return optimizer_step()


@cache
def _muon_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(MUON_STREAMS)]


@cache
def _device_slot_weights(device: torch.device, block_size: int) -> Tensor:
    return to_device(slot_weights(block_size), device)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
