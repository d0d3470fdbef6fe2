"""How far a run trains, and what it has measured and delivered on the way."""

import math
from typing import Self

from pydantic import NonNegativeInt, PositiveInt

from draftpod.run.completion import EarlyEnd
from draftpod.run.finish import wind_down_steps
from draftpod.run.growth import min_rows_after_growth
from draftpod.run.stored import Stored
from draftpod.settings import RecipeSettings
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.protocol.events import Evaluated

MIN_EVAL_STEPS = 200
TRAINED_PER_EVALUATED = 100  # blocks; one that is only drafted, on the plain path, costs about what a trained one does
FIRST_EXPORT_SHARE = 0.02
LATE_EVAL_SHARE = 0.2  # of the steps, before the end. Generation takes about half of the money.
SAME_DEADLINE_SECONDS = 600  # each pod under one cap works out its own


class WindDown(Stored):
    """The last stretch of a run that ends early."""

    reason: EarlyEnd
    start: NonNegativeInt
    planned_steps: PositiveInt
    deadline: float | None = None
    """Of the pod that began it, in Unix time."""

    def still_holds(self, is_requested: bool, deadline: float | None) -> bool:
        """Tells whether a start with this deadline keeps to it, or goes on to the planned end."""
        if is_requested or self.reason == "epochs":
            return True
        if self.reason != "deadline" or deadline is None or self.deadline is None:
            return False
        return deadline <= self.deadline + SAME_DEADLINE_SECONDS


class PendingExport(Stored):
    """An upload to drafter/ that may or may not have landed."""

    sha256: str
    """Of the new weights."""
    new: Evaluated | None
    old: Evaluated | None


class TrainingProgress(Stored):
    """The run's length in steps, its evaluations, and which of them is of the delivered drafter."""

    steps: PositiveInt
    warm_up_from: NonNegativeInt = 0
    asked_epochs: PositiveInt | None = None
    """Set where `steps` does not tell them."""
    wind_down: WindDown | None = None
    first_export_step: PositiveInt | None = None
    growth_steps: tuple[NonNegativeInt, ...] = ()
    extra_steps: NonNegativeInt = 0
    """Those that it took more because its batches were smaller before it grew."""
    mean_answer: float | None = None
    """The tokens in one of the run's own answers, by which a growth is priced."""
    curve: tuple[Evaluated, ...] = ()
    kept: Evaluated | None = None
    """Of the weights in drafter/. None while `pending_export` leaves that open."""
    exported_step: NonNegativeInt | None = None
    """Of the last export, for a run that holds no rows out."""
    weights_sha256: str | None = None
    """Of the weights in drafter/, unless `pending_export` has landed."""
    pending_export: PendingExport | None = None

    @classmethod
    def new(cls, steps: int, growths: int = 0) -> Self:
        """`growths` are those of the run whose rows it takes. All are there from the first step."""
        return cls(
            steps=steps, first_export_step=round(FIRST_EXPORT_SHARE * steps) or None, growth_steps=(0,) * growths
        )

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @property
    def planned_steps(self) -> int:
        return self.wind_down.planned_steps if self.wind_down else self.steps

    @property
    def late_eval_step(self) -> int | None:
        """An evaluation near the start of the money's last tenth, whose gain is read from there."""
        if not self.first_export_step:  # a run of the first release, or of very few steps
            return None
        if self.wind_down and self.wind_down.reason != "deadline":  # which leaves no time for one
            return self.wind_down.start
        return self.planned_steps - round(LATE_EVAL_SHARE * (self.planned_steps - self.warm_up_from))

    def epochs(self, steps_per_epoch: int) -> int:
        """Counts the epochs, with the last, though it may be cut short."""
        return self.asked_epochs or math.ceil(self.planned_steps / steps_per_epoch)

    def with_steps(self, steps: int, checkpoint: int) -> Self:
        """Returns it with this last step, and no wind-down. A rate that has begun to wind down warms up again."""
        has_decayed = self.wind_down is not None and checkpoint > self.wind_down.start
        warm_up_from = checkpoint if has_decayed else self.warm_up_from
        return self.replace(steps=steps, warm_up_from=warm_up_from, wind_down=None, asked_epochs=None)

    def grown(self, corpus: Corpus, growths: int, settings: RecipeSettings, checkpoint: int) -> Self:
        """Returns it going on from the checkpoint, for no fewer steps than if every row had been there at first."""
        old_rows = len(corpus.training_rows(len(self.growth_steps)))
        rows_to_go = min_rows_after_growth(old_rows, len(corpus.training) - old_rows, settings.epochs)
        old_batch_size = settings.rows_per_step(old_rows)
        batch_size = settings.rows_per_step(len(corpus.training))
        extra_steps = checkpoint - round((checkpoint - self.extra_steps) * old_batch_size / batch_size)
        steps = extra_steps + settings.epochs * math.ceil(len(corpus.training) / batch_size)
        steps = max(steps, checkpoint + math.ceil(rows_to_go / batch_size))
        if settings.train_hours and settings.epochs <= self.epochs(math.ceil(old_rows / old_batch_size)):
            timed_epochs = (self.planned_steps - self.extra_steps) * old_batch_size / old_rows
            steps = max(checkpoint + 1, extra_steps + round(timed_epochs * len(corpus.training) / batch_size))
        return self.replace(
            steps=steps,
            warm_up_from=checkpoint,
            wind_down=None,
            asked_epochs=settings.epochs,
            extra_steps=extra_steps,
            growth_steps=self.growth_steps + (checkpoint,) * (growths - len(self.growth_steps)),
        )

    def without_wind_down(self, checkpoint: int) -> Self:
        """Returns it as it was planned."""
        return self.with_steps(self.planned_steps, checkpoint).replace(asked_epochs=self.asked_epochs)

    def shortened_to(self, epochs: int, steps_per_epoch: int, checkpoint: int) -> Self:
        """Returns it with fewer epochs. If their end is near or has passed, it winds down from the checkpoint."""
        steps = self.extra_steps + epochs * steps_per_epoch
        if not self.wind_down and steps >= checkpoint + wind_down_steps(checkpoint):
            return self.replace(steps=min(steps, self.steps), asked_epochs=epochs)
        ending = self.wound_down("epochs", checkpoint, wind_down_steps(checkpoint)) or self
        whole_epochs = (ending.steps - self.extra_steps) // steps_per_epoch  # asking for these again adds no step
        return ending.replace(asked_epochs=max(epochs, whole_epochs))

    def wound_down(self, reason: EarlyEnd, start: int, steps: int, deadline: float | None = None) -> Self | None:
        """Returns it ending this many steps after `start`. None if it winds down already, or would end no sooner."""
        if self.wind_down or start + steps >= self.steps:
            return None
        wind_down = WindDown(reason=reason, start=start, planned_steps=self.steps, deadline=deadline)
        return self.replace(steps=start + steps, wind_down=wind_down)

    def with_evaluation(self, evaluation: Evaluated) -> Self:
        """Adds a point to the curve. A step that is redone after a restart appears once."""
        by_step = {point.step: point for point in self.curve}
        if evaluation.dollars is None and evaluation.step in by_step:  # the same weights, measured anew
            evaluation = evaluation.model_copy(update={"dollars": by_step[evaluation.step].dollars})
        by_step[evaluation.step] = evaluation
        return self.replace(curve=tuple(by_step[step] for step in sorted(by_step)))

    @property
    def acceptance_before(self) -> float | None:
        return next((point.acceptance_length for point in self.curve if point.step == 0), None)


def default_eval_steps(corpus: Corpus, blocks_per_step: float) -> int:
    """Returns the steps between evaluations at which they take about 1% of the time."""
    return max(MIN_EVAL_STEPS, math.ceil(TRAINED_PER_EVALUATED * corpus.held_out_anchors / blocks_per_step))
