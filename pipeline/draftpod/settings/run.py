"""The settings that decide a run's result."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from draftpod.settings.base import Frozen, GeneratePrecision, Indices
from draftpod.settings.recipes import BATCH_SIZE_BY_ROWS, DEFAULT_RECIPE, RECIPES, RecipeName


def _recipe_default(name: str) -> Callable[[dict[str, Any]], Any]:
    return lambda settings: getattr(RECIPES[settings.get("recipe", DEFAULT_RECIPE)], name)


class TargetSettings(Frozen):
    """The target model"""

    model: str | None = None
    """The model to be sped up: a Hugging Face name or a folder."""
    revision: str | None = None
    """Its branch, tag or commit. The run keeps the commit that it started with."""
    allow_untrainable: bool = False
    """Generate with a target that training would refuse, for the answers alone."""
    allow_unservable: bool = False
    """Train for a target for which SGLang cannot serve a DFlash drafter, such as Gemma 3 or Qwen2."""


class SeedSettings(Frozen):
    """Randomness"""

    seed: NonNegativeInt = 0
    """Decides the drafter's first weights, the row order, the anchors and the transformers engine's samples."""


class GenerationSettings(Frozen):
    """The answers (the run remembers these)"""

    prompts: str | None = None
    """A file, folder or glob, local or on s3://, or a Hugging Face dataset."""
    prompt_column: str | None = None
    """The column that holds the prompt, or a path to it such as request.messages. Default: found by its name."""
    answers: Literal["generated", "recorded"] = "generated"
    """Have the target answer the prompts, or take the answers that it gave in the source, such as a request log."""
    limit: PositiveInt | None = None
    """Use only this many rows from the start of the source."""
    max_new_tokens: PositiveInt = 4096
    """The longest answer."""
    thinking: bool = True
    """Let the model think first, if its template can."""
    temperature: float | None = Field(None, ge=0)
    """0 is greedy. Like the five below, it defaults to the model's generation config."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this probability."""
    top_k: NonNegativeInt | None = None
    """Sample from this many of the likeliest tokens; 0 for all."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Leave out tokens below this share of the likeliest one's probability."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Subtracted from the logit of each token already in the answer."""
    repetition_penalty: float | None = Field(None, gt=0, le=2)
    """Divides the logit of each token already in the answer."""
    generate_precision: GeneratePrecision | None = None
    """The target's precision while it answers. fp8-all narrows its caches too. Default: the checkpoint's own."""


class RecipeSettings(Frozen):
    """The drafter and its training (the run remembers these)"""

    data: str | None = None
    """Train on another run's answers, or on a source whose rows have `input_ids` and `loss_mask`."""
    init: str | None = None
    """Start from this drafter, and take its shape: a run, a folder or a Hugging Face name."""
    recipe: RecipeName = DEFAULT_RECIPE
    """The training method. The other two take 6 epochs, blocks of 16, 512 anchors and 32 rows a step."""
    epochs: PositiveInt = Field(default_factory=_recipe_default("epochs"))
    """Passes over the rows. More continue a run, even a finished one, and fewer end one sooner. Default: 2."""
    early_stopping: bool = True
    """Wind down and finish once held-out acceptance has stopped rising."""
    train_hours: PositiveFloat | None = None
    """In place of --epochs: as many steps as the first host makes in this time."""
    batch_size: PositiveInt | None = Field(default_factory=_recipe_default("batch_size"))
    """Rows per optimizer step, on any number of GPUs. Default: from 4 to 32, more for more data."""
    learning_rate: PositiveFloat | None = None
    """The peak of the schedule. Default: the recipe's."""
    block_size: int = Field(default_factory=_recipe_default("block_size"), ge=2, le=64)
    """Tokens in a drafted block, counting the anchor. Default: 8."""
    draft_layers: PositiveInt = 5
    """Layers in the drafter."""
    anchors: PositiveInt | None = Field(default_factory=_recipe_default("anchors"))
    """Blocks trained per row and epoch. Default: three for every eight tokens of an answer."""
    target_layers: Indices | None = None
    """The target's layers that feed the drafter, such as 1,14,27. Default: five, evenly spread."""
    max_length: int = Field(32768, ge=4)
    """The longest row: no prompt is answered past it. Unless set, it falls as far as 8192 where memory is short."""
    holdout: NonNegativeInt | None = None
    """Conversations kept out of training, to measure acceptance. Default: one in twenty, at most 128."""
    eval_steps: PositiveInt | None = None
    """Steps between evaluations. Default: as few as cost about 1% of the time, and at least 200."""

    def rows_per_step(self, rows: float) -> int:
        """Return the batch size for this many training rows."""
        return self.batch_size or max(size for least, size in BATCH_SIZE_BY_ROWS.items() if rows >= least)

    def anchors_among(self, places: float) -> int:
        """Return the number of anchors in a row that has this many places for one."""
        anchors = min(self.anchors, places) if self.anchors else RECIPES[self.recipe].anchored_share * places
        return max(1, round(anchors))


class EvalSettings(Frozen):
    """What to measure"""

    drafter: str | None = None
    """Measure this drafter in place of the run's: another run, a folder or a Hugging Face name."""
    served_block_size: int | None = Field(None, ge=2, le=64)
    """Draft in blocks of this size, as a server can. Default: the size that it was trained at."""


class QualitySettings(Frozen):
    """Checking the data"""

    quality_gate: Literal["refuse", "report"] = "refuse"
    """What to do when answers are mostly trivial, identical, unsupervised, looping or garbled."""
