"""What the planner of training decides, as the workers and `plan train --json` get it."""

from typing import Literal

from draftpod.machine.hardware import Gpus
from draftpod.plan.host_resources import HostResources
from draftpod.plan.layout import Arrangement, stage_layers
from draftpod.plan.reason import Reason
from draftpod.settings import Frozen, Layout, Precision, json_keys


class TrainPlan(Frozen):
    """How one node trains."""

    model_config = json_keys(target_layer_ids="taps")

    device: Literal["cuda", "cpu"]
    layout: Layout
    target_gpus: Gpus
    drafter_gpus: Gpus
    target_group_size: int = 1
    """Each run of this many target GPUs shares one copy of the target."""
    precision: Precision
    fp8_weights: bool = False
    """Whether an unquantized target is rounded to fp8 as it is loaded."""
    target_as_served: bool = True
    """Whether the target has the weights that a server will have, and computes with them at full width."""
    kernels: Literal["tuned", "plain"]
    target_layer_ids: tuple[int, ...]
    pack_tokens: int
    chunk_anchors: int
    buffer_depth: int
    warm_up_steps: int
    """The steps that pass before a step's time says anything."""
    host: HostResources
    gpu_bytes: dict[int, int]
    """The expected peak on each GPU."""
    tokens_per_second: float | None
    seconds: float | None
    reasons: tuple[Reason, ...]

    @property
    def arrangement(self) -> Arrangement:
        return Arrangement(self.layout, self.target_gpus, self.drafter_gpus, self.target_group_size)

    def layers_of_stage(self, stage: int) -> range:
        """Return the target's layers that this GPU of a group runs."""
        return stage_layers(self.target_layer_ids[-1] + 1, self.target_group_size)[stage]
