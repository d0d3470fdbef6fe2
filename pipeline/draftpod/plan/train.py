"""Plans training: which process does what, at which precision, and with packs and chunks of which size."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from draftpod.console import counted, gibibytes
from draftpod.errors import DraftpodError, UnfitHostError, UserError
from draftpod.machine.catalog import cards_with
from draftpod.machine.hardware import GIB, Gpus, Machine
from draftpod.model.target.families import MAX_TARGET_GROUP
from draftpod.plan.host_resources import (
    ResourceDemand,
    fits,
    fits_easily,
    plan_host_resources,
    refuse_host,
)
from draftpod.plan.layout import Arrangement, arrangements, stage_layers, tokens_per_second
from draftpod.plan.memory import COMPILER_RAM, Footprint
from draftpod.plan.piece_sizes import PACK_TOKENS, piece_sizes
from draftpod.plan.precision import training_precision
from draftpod.plan.rates import (
    Rates,
    add_forecast,
    chunk_efficiency,
    estimate_training_rates,
    muon_seconds,
)
from draftpod.plan.reason import Reasons, set_by
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.workload import Workload
from draftpod.settings import Settings
from draftpod.settings.recipes import RECIPES

USABLE_MEMORY_FRACTION = 0.96  # of a GPU's free memory; the allocator wastes the rest
MIN_SPLIT_SPEEDUP = 1.05  # it stalls whenever its two sides are out of step, which the shared layout cannot be
TIE_RATIO = 1.005  # a tie goes to the split with fewer drafters, since the all-reduce's time is only a guess
SUPERVISOR_RAM = GIB
MAX_BUFFER_DEPTH = 4


@dataclass(frozen=True)
class PlanFeedback:
    """What this start has found out so far."""

    rates: Rates | None = None
    gpu_overflows: int = 0
    ram_overflows: int = 0
    fp8_refusal: str | None = None
    keep_gpus: Gpus | None = None
    """The GPUs that an earlier job of this start ran on, if the plan is to keep to them."""

    def after_overflow(self, on_gpu: bool) -> "PlanFeedback":
        """Count one more time that a GPU, or the container, ran out of memory."""
        if on_gpu:
            return replace(self, gpu_overflows=self.gpu_overflows + 1)
        return replace(self, ram_overflows=self.ram_overflows + 1)


def plan_training(
    machine: Machine, work: Workload, settings: Settings, feedback: PlanFeedback | None = None, nodes: int = 1
) -> TrainPlan:
    """Return the fastest plan that fits this machine, or refuse with what the job would take."""
    return _Planner(machine, work, settings, feedback or PlanFeedback(), nodes).plan()


class _Planner:
    """Makes the choices of one plan in turn, and gathers their reasons."""

    def __init__(self, machine: Machine, work: Workload, settings: Settings, feedback: PlanFeedback, nodes: int):
        self.machine = machine
        self.work = work
        self.settings = settings
        self.feedback = feedback
        self.nodes = nodes
        self.on_gpu = bool(machine.gpus) and not settings.device
        self.device: Literal["cuda", "cpu"] = "cuda" if self.on_gpu else "cpu"
        self.reasons = Reasons()
        self._device_bytes: dict[tuple[object, ...], int] = {}  # most arrangements have their processes in common
        self._check_inputs()
        self.tuned = self._uses_tuned_kernels()
        gpus = [machine.gpus[gpu] for gpu in self._gpus]
        self.precision, why = training_precision(gpus, work, settings.precision, self.tuned, feedback.fp8_refusal)
        self.reasons.add("precision", self.precision, f"{why}; master weights are fp32")
        self.known_rates = self._known_rates()

    def plan(self) -> TrainPlan:
        arrangement, fitting = self._choose_arrangement()
        depth = self._buffer_depth(arrangement, fitting)
        footprint = self._shrunk_after_overflows(fitting)
        peaks = self._peaks(arrangement, footprint)
        self._explain_footprint(footprint, peaks)
        demand = self._demand(arrangement, footprint, depth)
        host = plan_host_resources(self.machine, demand, self.settings, self.reasons, self.feedback.ram_overflows)
        rate = seconds = None
        if self._rates(fitting) and not self.work.evaluates_only:
            rate = self._speed(arrangement, fitting)
            basis = "expected" if self.known_rates else "estimated"
            seconds = add_forecast(self.reasons, rate, basis, self._total_tokens(rate), self.settings.price)
        return TrainPlan(
            device=self.device,
            layout=arrangement.layout,
            target_gpus=arrangement.targets,
            drafter_gpus=arrangement.drafters,
            target_group_size=arrangement.group_size,
            precision=self.precision,
            fp8_weights=footprint.fp8_weights,
            target_as_served=self.precision != "fp8" and footprint.fp8_weights == self._is_served_in_fp8,
            kernels="tuned" if self.tuned else "plain",
            target_layer_ids=self.work.target_layer_ids,
            pack_tokens=footprint.pack_tokens,
            chunk_anchors=footprint.chunk_anchors,
            buffer_depth=depth,
            warm_up_steps=self._warm_up_steps(arrangement, footprint, depth),
            host=host,
            gpu_bytes=peaks,
            tokens_per_second=rate,
            seconds=seconds,
            reasons=tuple(self.reasons),
        )

    def _check_inputs(self) -> None:
        machine = self.machine
        if machine.rented_from and not machine.gpus and not self.settings.device:
            raise UnfitHostError(
                f"This {machine.rented_from} pod shows no GPU, so training would crawl while the pod bills. "
                "Use another pod, or accept that with --device cpu."
            )
        if self.on_gpu and not machine.usable:
            raise UnfitHostError(f"No GPU on this host works: {machine.gpus[0].fault}. Use another host.")
        if self.settings.pack_tokens and self.settings.pack_tokens < self.work.longest_row:
            raise UserError(f"--pack-tokens must hold the longest row, which has {self.work.longest_row:,} tokens.")

    @property
    def batch_size(self) -> int:
        return self.settings.rows_per_step(self.work.rows)

    def _total_tokens(self, rate: float) -> float:
        """Return the tokens of all epochs. A run that has begun remembers the epochs that its hours came to."""
        if self.settings.train_hours and "epochs" not in self.settings.model_fields_set:
            return rate * self.settings.train_hours * 3600
        return self.work.tokens * self.settings.epochs

    def _choose_arrangement(self) -> tuple[Arrangement, Footprint]:
        """Return the fastest arrangement that fits, with the largest packs and chunks that fit."""
        for candidates, fp8_weights in self._ways_to_fit():
            fitting = {one: self._largest_footprint(one, fp8_weights) for one in candidates}
            if footprints := {one: footprint for one, footprint in fitting.items() if footprint}:
                break
        else:
            raise self._refusal()
        demands = {one: self._demand(one, footprint, depth=1) for one, footprint in footprints.items()}
        feasible = [one for one, demand in demands.items() if fits(self.machine, demand)]
        if not feasible:
            raise refuse_host(self.machine, next(iter(demands.values())))
        without_idle_drafters = [one for one in feasible if len(one.drafters) * self.nodes <= self.batch_size]
        speeds = {one: self._speed(one, footprints[one]) for one in without_idle_drafters or feasible}
        best = _fastest(speeds)
        why = self._why_arrangement(best, speeds, len(candidates))
        if best.layout == "split" and candidates[0].layout == "shared" and candidates[0] not in footprints:
            why += "; both models do not fit one GPU"
        workers = counted(len(best.gpus), "GPU" if self.on_gpu else "CPU worker")
        self.reasons.add("layout", f"{best.name}, {workers}", why)
        self._explain_target(best, footprints[best])
        return best, footprints[best]

    def _ways_to_fit(self) -> Iterator[tuple[list[Arrangement], bool]]:
        """Yield arrangements, and whether they round the target to fp8 as it loads, from the simplest way on.

        Training that multiplies in fp8 loses nothing by that, so it rounds before it spreads the target over more GPUs.
        An evaluation rounds only what the server will, or else as its last resort.
        """
        target = self.work.target
        can_round = self.on_gpu and target.capabilities.has_tuned_path and not target.quantized
        ways = [(size, False) for size in self._group_sizes()]
        if self.work.evaluates_only and can_round:
            rounding = [(size, True) for size, _ in ways]
            ways = rounding if self._is_served_in_fp8 else ways + rounding
        elif self.precision == "fp8" and can_round:
            ways = [(size, fp8_weights) for size, _ in ways for fp8_weights in (False, True)]
        for size, fp8_weights in ways:
            if candidates := arrangements(self.machine, self._gpus, self.settings, size):
                yield candidates, fp8_weights

    def _group_sizes(self) -> range:
        target = self.work.target
        max_size = min(MAX_TARGET_GROUP, self.work.target_layer_ids[-1] + 1) if target.capabilities.can_split else 1
        size = self.settings.target_group_size
        if not size:
            return range(1, max_size + 1 if self.on_gpu else 2)
        if size > max_size:
            raise UserError(f"--target-group-size can be at most {max_size} for this {target.family} model.")
        if not arrangements(self.machine, self._gpus, self.settings, size):
            raise UserError(
                f"--target-group-size {size} needs a split layout, with a multiple of {size} GPUs for the target and "
                "at least one more for the drafter."
            )
        return range(size, size + 1)

    def _explain_target(self, arrangement: Arrangement, footprint: Footprint) -> None:
        if arrangement.group_size > 1:
            why = set_by("target_group_size") if self.settings.target_group_size else "it does not fit fewer"
            self.reasons.add("groups", f"each target on {arrangement.group_size} GPUs", why)
        if footprint.fp8_weights:
            served = self.work.evaluates_only and self._is_served_in_fp8
            why = "as it will be served" if served else "the target does not fit in bf16"
            self.reasons.add("weights", "rounded to fp8 as they load", why)

    @property
    def _is_served_in_fp8(self) -> bool:
        return self.work.served_in_fp8 and self.on_gpu and self.work.target.capabilities.has_tuned_path

    def _why_arrangement(self, best: Arrangement, speeds: dict[Arrangement, float], candidates: int) -> str:
        if runner_up := next((one for one in _ranked(speeds) if one.name != best.name), None):
            lead = speeds[best] / speeds[runner_up] - 1
            if lead < 0:
                return f"a {runner_up.name} would gain only {-lead:.0%}"
            return f"{lead:.0%} ahead of {runner_up.name}"
        if self.settings.layout or self.settings.target_gpus or self.settings.drafter_gpus:
            return "as set"
        return "nothing else fits" if candidates > 1 else "target and drafter take turns"

    def _footprints(self, fp8_weights: bool) -> Iterator[Footprint]:
        """Yield the sizes to try, the largest first."""
        uses_muon = RECIPES[self.settings.recipe].use_muon
        for pack_tokens, chunk_anchors in piece_sizes(self.work, self.settings, self.on_gpu, self.tuned):
            yield Footprint(self.work, self.precision, self.device, pack_tokens, chunk_anchors, uses_muon, fp8_weights)

    def _largest_footprint(
        self, arrangement: Arrangement, fp8_weights: bool, if_idle: bool = False
    ) -> Footprint | None:
        """Return the largest sizes that fit the free GPU memory, or what would be free without other programs."""
        free_bytes = [gpu.idle_bytes if if_idle else gpu.free_bytes for gpu in self.machine.gpus]
        for footprint in self._footprints(fp8_weights):
            peaks = self._peaks(arrangement, footprint)
            if all(peak <= USABLE_MEMORY_FRACTION * free_bytes[gpu] for gpu, peak in peaks.items()):
                return footprint
        return None

    def _peaks(self, arrangement: Arrangement, footprint: Footprint) -> dict[int, int]:
        """Return the expected peak of each GPU's memory."""
        if not self.on_gpu:
            return {}
        peaks = Counter[int]()
        stages = stage_layers(self.work.target_layer_ids[-1] + 1, arrangement.group_size)
        for process in arrangement.processes:
            drafters = len(arrangement.drafters) if process.drafter else 1
            role = (process.target, process.drafter, drafters, stages[process.stage] if process.target else None)
            key = (footprint.pack_tokens, footprint.chunk_anchors, footprint.fp8_weights, *role)
            if key not in self._device_bytes:
                self._device_bytes[key] = footprint.device_bytes(*role)
            peaks[process.gpu] += self._device_bytes[key]
        return dict(peaks)

    def _shrunk_after_overflows(self, footprint: Footprint) -> Footprint:
        """Halve the sizes for each time that memory ran out.

        Even sizes that the user set are halved: the result is the same, and the other choice is to stop.
        """
        halvings = self._halvings
        pack_tokens = max(self.work.longest_row, footprint.pack_tokens >> max(0, halvings - 1))
        return replace(footprint, pack_tokens=pack_tokens, chunk_anchors=max(1, footprint.chunk_anchors >> halvings))

    def _buffer_depth(self, arrangement: Arrangement, footprint: Footprint) -> int:
        """Choose a depth that lets the targets work through a drafter's pause, as far as RAM allows."""
        depth = self.settings.buffer_depth or MAX_BUFFER_DEPTH
        if not self.settings.buffer_depth:
            while depth > 1 and not fits_easily(self.machine, self._demand(arrangement, footprint, depth)):
                depth //= 2
        depth = max(1, depth >> self.feedback.ram_overflows)
        if arrangement.layout == "split":
            size = f"{gibibytes(footprint.state_bytes)} each, in RAM"
            why = set_by("buffer_depth") if self.settings.buffer_depth else size
            self.reasons.add("buffer", f"{counted(depth, 'pack')} waiting", why)
        return depth

    def _warm_up_steps(self, arrangement: Arrangement, footprint: Footprint, depth: int) -> int:
        """Count the steps before a rate can be measured.

        Targets fill their buffers while the drafters start. Until that is used up, a slow target does not show.
        """
        if arrangement.layout == "shared":
            return 1
        buffered_tokens = len(arrangement.targets) * self.nodes * (depth + 2) * footprint.pack_tokens
        return 1 + math.ceil(2 * buffered_tokens / (self.batch_size * self.work.mean_row))

    def _demand(self, arrangement: Arrangement, footprint: Footprint, depth: int) -> ResourceDemand:
        processes = arrangement.processes
        workers_ram = sum(footprint.ram_bytes(process.target, process.drafter, depth) for process in processes)
        return ResourceDemand(
            len(processes),
            resident_bytes=SUPERVISOR_RAM + workers_ram,
            loading_bytes=0,  # weights load from mapped files, whose pages the kernel can drop
            loaders=len(processes),
            worker_bytes=COMPILER_RAM,
            saving_bytes=footprint.saving_ram,
        )

    def _speed(self, arrangement: Arrangement, footprint: Footprint) -> float:
        rates = self._rates(footprint)
        if rates is None:  # on a CPU nothing is known, and all arrangements tie
            return 1.0
        efficiency = chunk_efficiency(footprint.chunk_anchors * self.work.drafter.block_size)
        rates = Rates(target=rates.target, drafter=rates.drafter * efficiency)
        optimizer_seconds = 0.0
        if footprint.uses_muon and self.on_gpu and not self.settings.drafter_rate:  # a given rate has it counted
            optimizer_seconds = muon_seconds(self.machine.gpus[arrangement.drafters[0]], self.work.drafter)
        return tokens_per_second(
            self.machine, arrangement, rates, self.work, self.batch_size, self.nodes, self.precision, optimizer_seconds
        )

    def _known_rates(self) -> Rates | None:
        """Return one GPU's rates, as measured or as given."""
        if self.feedback.rates:
            return self.feedback.rates
        given = {"target": self.settings.target_rate, "drafter": self.settings.drafter_rate}
        if all(given.values()):
            return Rates.model_validate(given)
        if any(given.values()):
            raise UserError("Give both --target-rate and --drafter-rate, or neither.")
        return None

    def _rates(self, footprint: Footprint) -> Rates | None:
        """Return the known rates, or else an estimate for the slowest GPU."""
        estimates = (estimate_training_rates(self.machine.gpus[gpu], footprint) for gpu in self._gpus)
        return self.known_rates or min(estimates, key=lambda rates: rates.target, default=None)

    @property
    def _halvings(self) -> int:
        return self.feedback.gpu_overflows if self.on_gpu else self.feedback.ram_overflows

    @property
    def _gpus(self) -> Gpus:
        if not self.on_gpu:
            return ()
        return self.feedback.keep_gpus or self.machine.usable

    def _uses_tuned_kernels(self) -> bool:
        possible = self.on_gpu and self.settings.precision != "fp32"
        if self.settings.kernels == "tuned" and not possible:
            raise UserError("--kernels tuned needs a GPU, and a precision narrower than fp32.")
        if self.settings.kernels == "plain" or not possible:
            why = set_by("kernels") if self.settings.kernels else "the tuned ones need a GPU, and less than fp32"
            self.reasons.add("kernels", "plain", why)
            return False
        return not self.work.evaluates_only  # one evaluation would not pay for the compiling

    def _explain_footprint(self, footprint: Footprint, peaks: dict[int, int]) -> None:
        why = [set_by(name) for name in ("pack_tokens", "chunk_anchors") if getattr(self.settings, name)]
        if self._halvings:
            why = ["smaller, since memory ran out"]
        if peaks:
            fullest = max(peaks, key=lambda gpu: peaks[gpu] / self.machine.gpus[gpu].free_bytes)
            why.append(f"{gibibytes(peaks[fullest])} of the {gibibytes(self.machine.gpus[fullest].free_bytes)} free")
        choice = f"{footprint.pack_tokens:,} tokens, {footprint.chunk_anchors:,} blocks"
        self.reasons.add("pieces", choice, "; ".join(why) or "larger ones gain nothing on a CPU")

    def _refusal(self) -> DraftpodError:
        """Return the error for a job that fits in no arrangement, with the GPUs that it would take."""
        ways = [(one, fp8_weights) for candidates, fp8_weights in self._ways_to_fit() for one in candidates]
        free = ", ".join(gibibytes(self.machine.gpus[gpu].free_bytes) for gpu in ways[0][0].gpus)
        if any(self._largest_footprint(*way, if_idle=True) for way in ways):
            return UnfitHostError(f"Other programs hold too much of this host's GPU memory. Free are only {free}.")
        *_, smallest = self._footprints(fp8_weights=ways[-1][1])
        target = smallest.device_bytes(target=True, drafter=False) / USABLE_MEMORY_FRACTION
        drafter = smallest.device_bytes(target=False, drafter=True) / USABLE_MEMORY_FRACTION
        both = smallest.device_bytes(target=True, drafter=True) / USABLE_MEMORY_FRACTION
        placement = ("layout", "target_gpus", "drafter_gpus", "target_group_size", "pack_tokens", "chunk_anchors")
        subject = "Training as set" if any(getattr(self.settings, name) for name in placement) else "Training"
        can_split = self.work.target.capabilities.can_split
        cause = "Several GPUs can share the target." if can_split else "The target has to fit on one GPU."
        if self.feedback.fp8_refusal:
            cause = f"It cannot use fp8, since {self.feedback.fp8_refusal}."
        if self.work.longest_row > PACK_TOKENS:
            cause += f" Its longest row has {self.work.longest_row:,} tokens, which --max-length would lower."
        return UserError(
            f"{subject} does not fit GPUs with {free} free. {cause}\n"
            f"It would take one GPU with {gibibytes(both)}{_example_cards(both)}, or one with {gibibytes(target)} for "
            f"the target{_example_cards(target)} and one with {gibibytes(drafter)} for the drafter."
        )


def _ranked(speeds: dict[Arrangement, float]) -> list[Arrangement]:
    """Sort arrangements from the fastest down, with the head start that the shared layout gets."""
    return sorted(speeds, key=lambda one: -speeds[one] * (MIN_SPLIT_SPEEDUP if one.layout == "shared" else 1))


def _fastest(speeds: dict[Arrangement, float]) -> Arrangement:
    ranked = _ranked(speeds)
    if ranked[0].layout == "shared":
        return ranked[0]
    tied = [one for one in ranked if one.layout == "split" and speeds[one] * TIE_RATIO >= speeds[ranked[0]]]
    return min(tied, key=lambda one: len(one.drafters))


def _example_cards(free_bytes: float) -> str:
    cards = cards_with(free_bytes)[:3]
    return f" ({', '.join(cards)})" if cards else ""
