"""The table of training recipes: the DFlash paper's (arXiv 2602.06036), and what has done better since.

A run keeps its recipe by name, so an entry never changes once it is released.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

RecipeName = Literal["draftpod-2", "draftpod", "paper"]
DEFAULT_RECIPE: RecipeName = "draftpod-2"
# The best batch size grows with about the square root of the data. From this many rows on, that many a step.
BATCH_SIZE_BY_ROWS = {0: 4, 2**15: 8, 2**17: 16, 2**19: 32}
RECIPE_DEFAULTS = ("epochs", "block_size", "batch_size", "anchors")  # the settings whose defaults a recipe gives


@dataclass(frozen=True)
class LabelSampling:
    """How the target's logits become soft labels."""

    top_k: int
    temperature: float
    top_p: float = 1.0


@dataclass(frozen=True)
class Recipe:
    """All that `--recipe` decides."""

    epochs: int = 6
    block_size: int = 16
    batch_size: int | None = 32
    anchors: int | None = 512
    anchored_share: float = 0.375
    """Of an answer's tokens in each epoch, where `anchors` is None."""
    even_anchors: bool = False
    """Whether a row's anchors are evenly spaced, and not drawn at random."""
    dflash2: bool = False
    """Whether the drafter gains DFlash2's convolutions and selector."""
    soft_labels: LabelSampling | None = None
    """Given, it learns the target's distribution, where that is known, and not just the written token."""
    greedy_label_temperature: float | None = None
    """In place of those labels' own, for a drafter that is served greedily: only the likeliest token counts then."""
    selector_loss: Literal["cross_entropy", "lk"] = "cross_entropy"
    state_loss_weight: float = 0
    """Of the squared distance from the target's final state, relative to that state's size. It takes soft labels."""
    use_shortlist: bool = False
    """Whether each step computes the logits of only a part of the vocabulary."""
    use_dpace: bool = False
    """Whether slots are weighted by D-PACE, and not by their position alone."""
    use_muon: bool = False
    muon_for_dflash2: bool = False
    """Whether Muon also trains the projections of the convolutions and the selector."""
    balance_channels: bool = False
    """Whether `fc` learns from each channel of the target's states at one pace, whatever the channel's size."""
    peak_lr: float = 6e-4
    lr_schedule: Literal["cosine", "constant_then_linear"] = "cosine"
    """How the learning rate falls to zero after the warm-up."""
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)
    """By the end of a parameter's name. Gains, kernels and codebooks have far larger values than a matrix."""
    beta2: float = 0.999


RECIPES: dict[RecipeName, Recipe] = {"paper": Recipe()}
RECIPES["draftpod"] = Recipe(
    dflash2=True,
    soft_labels=LabelSampling(top_k=8, temperature=0.5),
    use_dpace=True,
    use_muon=True,
    peak_lr=1e-3,
    lr_schedule="constant_then_linear",
    lr_multipliers={"norm.weight": 10, "base_kernel": 10, "_codebook": 10},
    beta2=0.99,
)
RECIPES["draftpod-2"] = replace(
    RECIPES["draftpod"],
    epochs=2,
    block_size=8,
    batch_size=None,
    anchors=None,
    even_anchors=True,
    soft_labels=LabelSampling(top_k=20, temperature=1.0, top_p=0.95),
    greedy_label_temperature=0.5,
    selector_loss="lk",
    state_loss_weight=4,
    use_shortlist=True,
    muon_for_dflash2=True,
    balance_channels=True,
    lr_multipliers={"norm.weight": 10, "base_kernel": 10, "predecessor_codebook": 30, "successor_codebook": 2.5},
)
