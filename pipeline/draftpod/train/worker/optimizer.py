"""Turns the gradients that a step has added up into one update, without ever waiting for the GPU.

Each tensor has one owner among the drafter processes. The owner gets the summed gradient, keeps the moments, makes the
update, and sends the new weights to the others. In bf16 and fp8 training both travel in bf16. The matmuls round the
weights to that anyway, so only the owner has all digits of a matrix, until `sync_master_weights`.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from draftpod.settings.recipes import Recipe
from draftpod.train.drafter.model import Drafter, Linear
from draftpod.train.protocol.checkpoint_format import Counters
from draftpod.train.worker.distributed import DistContext
from draftpod.train.worker.muon import balancing_scales, muon_update

GRADIENT_CLIP = 1.0
INITIAL_LOSS_SCALE = 16.0  # of a loss that is summed over a chunk's slots, so already thousands of times the mean
SCALE_GROWTH_INTERVAL = 500
MOMENTS = ("exp_avg", "exp_avg_sq")
ADAMW = {"beta1": 0.9, "eps": 1e-8, "weight_decay": 0.0}
MUON_PARAMS = ("fc.weight", "_proj.weight")  # the matrices of the context, attention and the MLPs
CONTEXT_PARAMS = ("fc.", "hidden_norm.", "k_proj.", "v_proj.", "k_norm.")


class Optimizer:
    """Muon and AdamW, sharded by tensor, with gradient clipping and fp16's loss scaling."""

    # These stay on the GPU, where each step decides for itself whether it counts.
    loss_scale: Tensor
    _updates: Tensor
    _skips: Tensor
    _skips_in_a_row: Tensor

    def __init__(self, drafter: Drafter, dist: DistContext, recipe: Recipe, from_scratch: bool = False) -> None:
        self._dist = dist
        self._recipe = recipe
        self._from_scratch = from_scratch
        self._scales_loss = drafter.dtype == torch.float16
        self._params = dict(drafter.named_parameters())
        self._transfer_dtype = torch.bfloat16 if drafter.dtype == torch.bfloat16 else torch.float32
        self._matmul_names = {
            f"{name}.weight" for name, module in drafter.named_modules() if isinstance(module, Linear)
        }
        self._owners = _assign_owners(self._params, dist.drafter_ranks)
        self._own_params = {name: weight for name, weight in self._params.items() if self._owners[name] == dist.rank}
        self._muon_names = {name for name in self._params if recipe.use_muon and name.endswith(MUON_PARAMS)}
        if recipe.muon_for_dflash2:
            self._muon_names |= self._matmul_names
        self._moments = {
            moment: {
                name: torch.zeros_like(self._own_params[name])
                for name in self._params_with(moment)
                if name in self._own_params
            }
            for moment in MOMENTS
        }
        self._adamw_groups = _group_by_lr_multiplier(self._moments["exp_avg_sq"], recipe)
        self._gradients = {name: torch.zeros_like(weight) for name, weight in self._params.items()}
        self._unreduced: deque[str] = deque()
        self._final_gradients: set[str] | None = None
        for name, weight in self._params.items():
            weight.grad = self._gradients[name]  # a process with no rows sends these zeros
            weight.register_post_accumulate_grad_hook(partial(self._on_gradient, name))
        self._begin_step()
        self.load_counters(Counters(loss_scale=INITIAL_LOSS_SCALE if self._scales_loss else 1.0))

    def start_last_backward(self) -> None:
        """Marks the step's last backward pass, in which each gradient is reduced while the rest are computed."""
        self._final_gradients = set()

    def step(self, loss_sum: Tensor, loss_weight: float, learning_rate: float) -> Tensor:
        """Updates the weights, unless the gradient is not finite. Returns [loss, grad norm, skips in a row]."""
        self._reduce_while(lambda _: True)
        self._dist.wait_for_transfers()
        gradients = [self._gradients[name] for name in self._own_params]
        own_norm = torch.nn.utils.get_total_norm(gradients).to(loss_sum.device, non_blocking=True)
        sums = torch.stack([loss_sum, own_norm.square()])
        self._dist.all_reduce([sums])
        divisor = loss_weight * self.loss_scale
        loss = sums[0] / loss_weight
        norm = sums[1].sqrt() / divisor
        skipped = ~(loss + norm).isfinite()
        self._update(divisor * (norm / GRADIENT_CLIP).clamp(min=1), skipped, learning_rate)
        for name, weight in self._params.items():
            dtype = self._transfer_dtype if name in self._matmul_names else weight.dtype
            self._dist.broadcast_async(weight.data, self._owners[name], dtype)
        self._update_counters(skipped)
        self._begin_step()
        return torch.stack([loss, norm, self._skips_in_a_row])

    def _update(self, divisor: Tensor, skipped: Tensor, learning_rate: float) -> None:
        exp_avgs = self._moments["exp_avg"]
        for name in self._own_params.keys() & self._muon_names:
            gradient = self._gradients[name].div_(divisor)
            weight = self._own_params[name].data
            is_balanced = self._recipe.balance_channels and name == "fc.weight"
            input_scales = self._balance(weight, gradient, skipped) if is_balanced else None
            muon_update(weight, gradient, exp_avgs[name], learning_rate, skipped, input_scales)
        for multiplier, names in self._adamw_groups.items():
            self._adamw(names, divisor, skipped, learning_rate * multiplier)

    def _balance(self, weight: Tensor, gradient: Tensor, skipped: Tensor) -> Tensor:
        """Returns the scales of the weight's input. The first update also applies them to weights that are random."""
        scales = balancing_scales(gradient, skipped)
        if self._from_scratch:
            weight.mul_(torch.where(self._updates == 0, scales, 1))
        return scales

    def _adamw(self, names: list[str], divisor: Tensor, skipped: Tensor, learning_rate: float) -> None:
        exp_avgs = self._moments["exp_avg"]
        exp_avg_sqs = self._moments["exp_avg_sq"]
        adamw(
            [self._own_params[name].data for name in names],
            [self._gradients[name] for name in names],
            [exp_avgs[name] for name in names],
            [exp_avg_sqs[name] for name in names],
            max_exp_avg_sqs=[],
            state_steps=[self._updates.float() for _ in names],
            fused=True,
            grad_scale=divisor,
            found_inf=skipped.float(),
            amsgrad=False,
            maximize=False,
            lr=learning_rate,
            beta2=self._recipe.beta2,
            **ADAMW,  # type: ignore[arg-type]
        )

    def _params_with(self, moment: str) -> dict[str, torch.nn.Parameter]:
        """Returns the parameters that have this moment. Muon keeps no second one."""
        if moment == "exp_avg":
            return self._params
        return {name: weight for name, weight in self._params.items() if name not in self._muon_names}

    def _begin_step(self) -> None:
        """Zeroes the gradients, and queues them for reducing."""
        torch._foreach_zero_(list(self._gradients.values()))
        # Every process has to reduce in the same order. This one is the backward pass's, with the context last.
        backwards = reversed(self._params)
        self._unreduced = deque(sorted(backwards, key=_is_context_param))
        self._final_gradients = None

    def _on_gradient(self, name: str, _weight: Tensor) -> None:
        if self._final_gradients is not None and not _is_context_param(name):
            self._final_gradients.add(name)
            self._reduce_while(self._final_gradients.__contains__)

    def _reduce_while(self, is_final: Callable[[str], bool]) -> None:
        while self._unreduced and is_final(self._unreduced[0]):
            name = self._unreduced.popleft()
            self._dist.reduce_async(self._gradients[name], self._owners[name], self._transfer_dtype)

    def _update_counters(self, skipped: Tensor) -> None:
        self._updates += ~skipped
        self._skips += skipped
        self._skips_in_a_row.add_(1).mul_(skipped)
        if self._scales_loss:
            growth = torch.where(self._updates % SCALE_GROWTH_INTERVAL == 0, 2.0, 1.0)
            self.loss_scale = self.loss_scale * torch.where(skipped, 0.5, growth)

    @property
    def counters(self) -> Counters:
        counts = {"updates": self._updates, "skips": self._skips, "skips_in_a_row": self._skips_in_a_row}
        scale = float(self.loss_scale) if self._scales_loss else INITIAL_LOSS_SCALE  # a later start may use fp16
        return Counters(loss_scale=scale, **{name: int(count) for name, count in counts.items()})

    def load_counters(self, counters: Counters) -> None:
        """Sets every process's counters to those that rank 0 passes."""
        scale = torch.tensor(counters.loss_scale if self._scales_loss else 1.0, device=self._dist.device)
        counts = torch.tensor([counters.updates, counters.skips, counters.skips_in_a_row], device=self._dist.device)
        self._dist.broadcast([scale, counts])
        self.loss_scale = scale
        self._updates, self._skips, self._skips_in_a_row = counts.unbind()

    def sync_master_weights(self) -> None:
        """Gives every process the owners' weights with all their digits. Every process has to call this."""
        self._dist.wait_for_transfers()
        for name, weight in self._params.items():
            self._dist.broadcast_async(weight.data, self._owners[name], weight.dtype)
        self._dist.wait_for_transfers()

    def gather(self, moment: str) -> dict[str, Tensor]:
        """Collects a moment's tensors in rank 0's RAM. Every process has to call this, and the others get none."""
        whole = {}
        for name, weight in self._params_with(moment).items():
            tensor = self._moments[moment][name] if name in self._own_params else torch.empty_like(weight)
            self._dist.broadcast_async(tensor, self._owners[name], tensor.dtype)
            self._dist.wait_for_transfers()
            self._dist.mark_progress()
            if self._dist.is_rank0:
                whole[name] = tensor.cpu()
        return whole

    def scatter(self, moment: str, fill: Callable[[str, Tensor], None]) -> None:
        """Loads a moment's tensors through rank 0's `fill`. Every process has to call this."""
        for name, weight in self._params_with(moment).items():
            tensor = self._moments[moment][name] if name in self._own_params else torch.empty_like(weight)
            if self._dist.is_rank0:
                fill(name, tensor)
            self._dist.broadcast([tensor])


def _group_by_lr_multiplier(names: Iterable[str], recipe: Recipe) -> dict[float, list[str]]:
    groups: dict[float, list[str]] = {}
    for name in names:
        multiplier = next((value for suffix, value in recipe.lr_multipliers.items() if name.endswith(suffix)), 1)
        groups.setdefault(multiplier, []).append(name)
    return groups


def _is_context_param(name: str) -> bool:
    """Tells whether the context's backward pass, which comes last, adds to this parameter's gradient."""
    return any(part in name for part in CONTEXT_PARAMS)


def _assign_owners(weights: dict[str, torch.nn.Parameter], ranks: list[int]) -> dict[str, int]:
    """Gives each tensor, largest first, to the rank that has the fewest elements so far."""
    loads = dict.fromkeys(ranks, 0)
    owners = {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owners[name] = min(loads, key=loads.__getitem__)
        loads[owners[name]] += weights[name].numel()
    return owners
