"""The sizes of a drafter, and the rule that derives them from its target."""

import itertools
import math
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from draftpod.errors import UserError
from draftpod.model.target.shape import MLP_RATIO, TargetShape
from draftpod.settings import Frozen, RecipeSettings, json_keys
from draftpod.settings.recipes import RECIPES

DEFAULT_TARGET_LAYER_COUNT = 5
WIDE_HIDDEN_SIZE = 8192


class ConvolutionShape(Frozen):
    """DFlash2's short convolutions over the slots of a block."""

    model_config = json_keys(kernel_size="taps")

    kernel_size: PositiveInt = 2
    group: PositiveInt
    """Channels that share the part of a tap's weight which depends on the input."""


class SelectorShape(Frozen):
    """DFlash2's selector, which picks among the top candidates of each slot."""

    rank: PositiveInt
    candidates: PositiveInt = 64
    """SGLang's kernel needs a power of two."""


class DrafterShape(Frozen):
    """The sizes of a drafter. With a convolution and a selector it is DFlash2, and otherwise DFlash."""

    model_config = json_keys(
        vocab_size="vocabulary", hidden_size="hidden", intermediate_size="mlp", target_layer_ids="taps"
    )

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    block_size: int = Field(ge=2)
    target_layer_ids: tuple[NonNegativeInt, ...]
    mask_token: NonNegativeInt
    sliding: tuple[bool, ...]
    """For each layer, whether it sees only a window."""
    window: PositiveInt = 2048
    causal: bool | None = None
    """Whether attention within a block is causal. None: only in the sliding layers."""
    rope_theta: PositiveFloat = 1e7
    norm_epsilon: PositiveFloat = 1e-6
    convolution: ConvolutionShape | None = None
    selector: SelectorShape | None = None

    @classmethod
    def for_target(cls, target: TargetShape, recipe: RecipeSettings, mask_token: int) -> Self:
        """Size a new drafter for this target."""
        if target.head_dim in (16, 32, 64, 128) and target.heads % target.kv_heads == 0:
            heads = target.heads
            kv_heads = target.kv_heads
            head_dim = target.head_dim
        else:  # heads that every attention kernel is fast on: 32, 8 and 128 for Qwen3.6-27B
            heads = _power_of_two_within(target.hidden_size // 128)
            kv_heads = max(1, heads // 4)
            head_dim = 128
        return cls(
            vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            intermediate_size=_mlp_width(target),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=recipe.block_size,
            target_layer_ids=_target_layer_ids(target, recipe.target_layers),
            mask_token=mask_token,
            sliding=(True,) * (recipe.draft_layers - 1) + (False,),
        ).for_recipe(recipe)

    def for_recipe(self, recipe: RecipeSettings) -> Self:
        """Return this drafter with the modules that the recipe adds."""
        if not RECIPES[recipe.recipe].dflash2:
            return self
        convolution = self.convolution or ConvolutionShape(group=math.gcd(16, self.hidden_size))
        selector = self.selector or SelectorShape(rank=min(256, _power_of_two_within(self.hidden_size // 4)))
        return self.model_copy(update={"convolution": convolution, "selector": selector})

    @property
    def layers(self) -> int:
        return len(self.sliding)

    @property
    def as_settings(self) -> dict[str, object]:
        """The settings that this shape stands for."""
        return {"draft_layers": self.layers, "target_layers": self.target_layer_ids, "block_size": self.block_size}

    @property
    def parameters(self) -> int:
        """All of the drafter's own weights. It borrows the embedding and the head."""
        per_layer = 2 * self.head_dim + 2 * self.hidden_size
        if self.convolution:
            per_layer += (
                4 * self.convolution.kernel_size * self.hidden_size * (1 + self.hidden_size // self.convolution.group)
            )
        selector = self.selector.rank * self.hidden_size + self.codebook_parameters if self.selector else 0
        return self.matrix_parameters + self.layers * per_layer + 2 * self.hidden_size + selector

    @property
    def matrix_parameters(self) -> int:
        """The weights of attention, the MLPs and the context's projection."""
        attention = self.hidden_size * self.head_dim * (2 * self.heads + 2 * self.kv_heads)
        return (
            self.layers * (attention + 3 * self.hidden_size * self.intermediate_size)
            + len(self.target_layer_ids) * self.hidden_size**2
        )

    @property
    def codebook_parameters(self) -> int:
        """The weights of the selector's codebooks, which are looked up and cost no matmul."""
        return 2 * self.vocab_size * self.selector.rank if self.selector else 0


def _mlp_width(target: TargetShape) -> int:
    """Return the width of the target's MLP or, for a mixture of experts, which has none to copy, a usual one.

    That also bounds a 70B's drafter, which then trains beside its fp8 target on one H200.
    """
    usual = MLP_RATIO * target.hidden_size
    if target.experts:
        return usual
    return min(usual, target.intermediate_size) if target.hidden_size >= WIDE_HIDDEN_SIZE else target.intermediate_size


def _power_of_two_within(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)


def _target_layer_ids(target: TargetShape, chosen: tuple[int, ...] | None) -> tuple[int, ...]:
    """Check the layers that the user chose to feed the drafter, or else spread them evenly."""
    if target.layers < 2:
        raise UserError("A target needs at least two layers: its last one cannot feed a drafter.")
    if chosen is None:
        first, last = (1, target.layers - 3) if target.layers >= 4 else (0, target.layers - 2)
        count = DEFAULT_TARGET_LAYER_COUNT
        return tuple(sorted({round(first + index * (last - first) / (count - 1)) for index in range(count)}))
    if any(earlier >= later for earlier, later in itertools.pairwise(chosen)):
        raise UserError("--target-layers must rise, with no repeats: SGLang hands the states over in that order.")
    if chosen[-1] > target.layers - 2:
        raise UserError(
            f"--target-layers can go up to {target.layers - 2}: the target has {target.layers} layers, "
            "and SGLang cannot tap the last."
        )
    return chosen
