"""Checks each tuned path against the plain one, on this model, this card and the first real pack."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from draftpod.console import counted
from draftpod.errors import first_line
from draftpod.model.target.weights import first_layer_of
from draftpod.plan.memory import max_bf16_layers
from draftpod.train.dataset.batches import Pack
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.forward_backward import DrafterStep
from draftpod.train.ops.utils import is_out_of_gpu_memory
from draftpod.train.protocol.events import Noted
from draftpod.train.protocol.job import Fp8RefusedError
from draftpod.train.target.fp8_layers import layer_cosines, quantize_layers, states_in_fp8
from draftpod.train.target.kernels import Kernels
from draftpod.train.target.packed import PackedTarget, can_pack
from draftpod.train.target.projections import fuse_projections
from draftpod.train.target.reference import PlainTarget, TargetForward
from draftpod.train.worker.calibration import MAX_PACKS, calibrate

# The least cosines between the two paths' results.
MIN_STATE_COSINE = 0.997  # bf16's own rounding takes 0.0002 in 30 trained layers
MIN_SPARSE_STATE_COSINE = 0.99  # rounding tips a router to another expert for some tokens
MIN_FP8_STATE_COSINE = 0.99  # benchmarks/fp8_tolerance.py measures what this much error does to acceptance
MIN_FP8_LAYER_COSINE = 0.998  # of one layer by itself: ten times the usual error, and a fifth of what all may have
MIN_GRADIENT_COSINE = 0.99
MIN_FP8_GRADIENT_COSINE = 0.9  # its rounding is noise, which the step's other rows average out
FINAL_STATE_TOLERANCE = 3  # the state that the head reads has gathered the most rounding, and the drafter never sees it
ROW_START_TOKENS = 4  # a leak from the row before shows most in these first tokens


@dataclass(frozen=True)
class ParityCheck:
    """Chooses a tuned path only if it agrees with the plain one, and reports the result.

    An fp8 plan has no room for the plain path, so there a failure raises Fp8RefusedError, and a new plan is made.
    """

    report: Callable[[Noted], None]
    in_fp8: bool = False
    random_weights: bool = False
    """They amplify rounding as trained weights do not, so only the drafter's figure in bf16 is then judged."""
    stages: int = 1
    """The GPUs that the target's layers lie on. Each checks its own, and may have that share of the error."""

    def choose_target(self, plain: PlainTarget, candidates: list[Kernels], pack: Pack) -> TargetForward:
        """Returns the packed target with the fastest kernels that give the plain one's states, or else `plain`.

        The kernels are judged before fp8 comes in, whose rounding would hide a small fault.
        """
        if not can_pack(plain.model):
            self.report(
                Noted(topic="target", text="plain", reason=f"this {plain.model.config.model_type} has no other")
            )
            self._refuse_fp8("the target")
            return plain
        expected = plain(pack)
        fuse_projections(plain.model)
        states_cosine = partial(_states_cosine, expected=expected, pack=pack, target=plain, stages=self.stages)
        has_experts = any(name.endswith(".experts") for name, _ in plain.model.named_modules())
        min_cosine = self._if_trained(MIN_SPARSE_STATE_COSINE if has_experts else MIN_STATE_COSINE)
        passed = {}
        for kernels in candidates:
            tuned = PackedTarget(plain.model, plain.target_layer_ids, kernels)
            if self._passes("target", f"tuned, with {kernels.name}", partial(states_cosine, tuned), min_cosine):
                passed[kernels.name] = tuned
        if not passed:
            self._refuse_fp8("the target")
            return plain
        tuned = passed[self._fastest("target", passed, pack, expected.device)]

        def measure_fp8_cosine() -> float:
            kept = [] if self.random_weights else self._layers_to_keep_in_bf16(tuned, plain, pack, states_cosine)
            quantize_layers(tuned, skip=kept)
            return states_cosine(tuned)

        min_fp8_cosine = self._if_trained(MIN_FP8_STATE_COSINE)
        if self.in_fp8 and not self._passes("target", "tuned in fp8", measure_fp8_cosine, min_fp8_cosine):
            self._refuse_fp8("the target")
        return tuned

    def choose_drafter(
        self, plain: DrafterStep, candidates: Mapping[str, Backend], pack: Pack, states: Tensor
    ) -> DrafterStep:
        """Returns the drafter on the fastest of these backends that gives the plain one's gradient, or else `plain`."""
        min_cosine = self._if_trained(MIN_FP8_GRADIENT_COSINE) if self.in_fp8 else MIN_GRADIENT_COSINE
        tuned_name = "tuned in fp8" if self.in_fp8 else "tuned"
        passed = {}
        for name, backend in candidates.items():
            tuned = replace(plain, backend=backend)
            measure_cosine = partial(_gradient_cosine, tuned, plain, pack, states)
            if self._passes("drafter", f"{tuned_name}, with {name}", measure_cosine, min_cosine):
                passed[name] = tuned
        chosen = plain
        if passed:
            passes = {name: partial(step.forward_backward, states=states) for name, step in passed.items()}
            chosen = passed[self._fastest("drafter", passes, pack, states.device)]
        else:
            self._refuse_fp8("the drafter")
        plain.drafter.zero_grad()
        return chosen

    def _if_trained(self, min_cosine: float) -> float:
        """Returns this bar or, for random weights, one that any finite result passes."""
        return -math.inf if self.random_weights else min_cosine

    def _layers_to_keep_in_bf16(
        self, target: PackedTarget, plain: PlainTarget, pack: Pack, states_cosine: Callable[[TargetForward], float]
    ) -> list[int]:
        """Returns the layers with outliers or, if sparing those is not enough, as many of the worst as may be spared.

        More layers with outliers than that refuse fp8.
        """
        cosines = _worst_means(layer_cosines(target, pack).cpu(), pack).nan_to_num(-1)
        worst = sorted(cosines.argsort()[: max_bf16_layers(len(cosines))].tolist())
        layers = [layer for layer, cosine in enumerate(cosines) if cosine < MIN_FP8_LAYER_COSINE]
        if len(layers) > len(worst):
            raise Fp8RefusedError(f"{len(layers)} layers have outliers, down to cosine {cosines.min():.4f}")
        if states_cosine(partial(states_in_fp8, target, skip=layers)) < MIN_FP8_STATE_COSINE:
            layers = worst
        if layers:
            first_layer = first_layer_of(plain.model)
            found = ", ".join(f"{cosines[layer]:.4f} at layer {first_layer + layer}" for layer in layers)
            text = f"{counted(len(layers), 'layer')} kept in bf16"
            self.report(Noted(topic="target", text=text, reason=f"fp8 there alone gives cosine {found}"))
        return layers

    def _fastest(
        self, topic: str, candidates: Mapping[str, Callable[[Pack], object]], pack: Pack, device: torch.device
    ) -> str:
        """Returns the name of the candidate that takes the least time on this card, and reports a contest."""
        if len(candidates) == 1:
            return next(iter(candidates))
        packs = [pack] * MAX_PACKS
        rates = {name: calibrate(process, packs, device).tokens_per_second for name, process in candidates.items()}
        winner, runner_up, *_ = sorted(rates, key=rates.__getitem__, reverse=True)
        lead = f"{rates[winner] / rates[runner_up] - 1:.1%} ahead of {runner_up}"
        self.report(Noted(topic=topic, text=f"fastest with {winner}", reason=lead))
        return winner

    def _refuse_fp8(self, model: str) -> None:
        if self.in_fp8:
            raise Fp8RefusedError(f"{model} did not prove itself in it")

    def _passes(self, topic: str, name: str, measure_cosine: Callable[[], float], min_cosine: float) -> bool:
        try:
            cosine = measure_cosine()
            finding = f"cosine {cosine:.4f} against the plain path"
        except Fp8RefusedError as error:
            cosine = math.nan
            finding = str(error)
        except Exception as error:  # whatever stops a kernel from importing, compiling or running
            if is_out_of_gpu_memory(error):
                raise
            cosine = math.nan
            finding = f"{type(error).__name__}: {first_line(error)}"
        passed = cosine >= min_cosine
        if passed and min_cosine == -math.inf:
            finding += ", which random weights cannot judge"
        self.report(Noted(topic=topic, text=name if passed else f"not {name}", reason=finding))
        return passed


def _states_cosine(tuned: TargetForward, expected: Tensor, pack: Pack, target: PlainTarget, stages: int) -> float:
    """Returns the cosine at the worst of the tapped layers, if every stage were to add as much error as this one."""
    layers = len(target.target_layer_ids)
    pairs = zip(tuned(pack).chunk(layers, dim=1), expected.chunk(layers, dim=1), strict=True)
    cosines = torch.stack([cosine_similarity(ours.float(), theirs.float()) for ours, theirs in pairs], dim=1).cpu()
    if not isinstance(target.model.get_decoder().norm, torch.nn.Identity):
        cosines[:, -1] = 1 - (1 - cosines[:, -1]) / FINAL_STATE_TOLERANCE
    return 1 - stages * (1 - float(_worst_means(cosines, pack).min()))


def _worst_means(cosines: Tensor, pack: Pack) -> Tensor:
    """Reduces [tokens, layers] to each layer's worst mean over a row, or over the starts of all rows."""
    groups = [cosines[start:end] for start, end in itertools.pairwise(pack.bounds)]
    groups.append(cosines[np.flatnonzero(pack.positions < ROW_START_TOKENS)])
    return torch.stack([group.mean(0) for group in groups]).amin(0)


def _gradient_cosine(tuned: DrafterStep, plain: DrafterStep, pack: Pack, states: Tensor) -> float:
    """Returns the worst cosine over the drafter's matrices, in which a difference in length counts too."""
    if tuned.backend.in_fp8:
        # On its own rows a trained drafter's gradient all but vanishes, and fp8's rounding is most of what is left.
        # Given the states of other tokens, it has as much to learn as a new one.
        states = states.roll(len(states) // 2, dims=0)

    def gradients(step: DrafterStep) -> list[Tensor]:
        # LK's gradient jumps where a draft's probability crosses the target's, so rounding alone would move it.
        step = replace(step, recipe=replace(step.recipe, selector_loss="cross_entropy"))
        step.drafter.zero_grad()
        step.forward_backward(pack, states, loss_scale=min(1.0, 64 / len(pack.anchors)))  # a sum that fp16 can hold
        # Not the selector's: its codebooks have none at first, and later rounding decides which of their rows do.
        weights = [*step.drafter.fc.parameters(), *step.drafter.layers.parameters()]
        return [weight.grad for weight in weights if weight.grad is not None and weight.dim() == 2]

    expected = [gradient.bfloat16() for gradient in gradients(plain)]  # half the memory, and digits enough
    pairs = zip(map(Tensor.float, expected), gradients(tuned), strict=True)
    gaps = [(ours - theirs).norm() ** 2 / (2 * ours.norm() * theirs.norm()) for theirs, ours in pairs]
    return 1 - float(torch.stack(gaps).max())
