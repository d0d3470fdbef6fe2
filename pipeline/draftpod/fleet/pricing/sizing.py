"""Sizes a job to --budget: how many prompts to answer, and how long to train on them.

By figures that others published, acceptance rises with the 0.065th power of the steps and, at equal steps, with only
the 0.012th power of the distinct rows. A dollar then gains most when training costs five times what generation does.
Those figures are not of our recipe, so while prompts are left it takes no more epochs than the recipe's default.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from draftpod.console import counted, dollars
from draftpod.errors import UserError
from draftpod.fleet.budget import RELEASE_SECONDS
from draftpod.fleet.pricing.job_size import JobSize
from draftpod.fleet.pricing.quote import HOURS_PER_WEEK, Quote
from draftpod.plan.reason import Reason
from draftpod.run.growth import REPLAYED_SHARE
from draftpod.settings import RecipeSettings

TRAINING_PER_GENERATION = 5
MAX_EPOCHS = 4  # those figures go no further
PLANNED_SHARE = 0.8  # of the budget. The rest is for a lost pod, a slow host, and answers longer than guessed.
MIN_PROMPTS = 100
MIN_TRAINING_HOURS = 0.25
QUOTED_TOKENS = 10**7
Sized = dict[str, float]


@dataclass(frozen=True)
class Size:
    """How much of a job the money buys."""

    share: float
    """Of the prompts."""
    epochs: int
    hours: float
    """Of generation and training."""


@dataclass(frozen=True)
class PaidFor:
    """What a run has already."""

    prompts: int = 0
    """Answered."""
    epochs_trained: float = 0
    """On those answers."""
    epochs: int | None = None
    """That training has set out on, if it has begun."""


def size_for(job: JobSize, quote: Quote, money: float, epochs: int | None, paid: PaidFor) -> Size:
    """Apply the rule to a job that takes all prompts. `epochs` fixes them."""
    affordable = min(
        (money - quote.upfront) / quote.hourly - quote.startup_hours - RELEASE_SECONDS / 3600,
        (job.settings.deadline or HOURS_PER_WEEK) - quote.startup_hours,
    )
    generation = job.answer_tokens / quote.rates["generate"].tokens_per_second / 3600 if job.answer_tokens else 0
    epoch = job.epoch_tokens / quote.rates["train"].tokens_per_second / 3600
    share_paid = min(1, paid.prompts / job.data.prompts) if job.data.prompts else 0
    affordable = max(0, affordable)
    hours = affordable + share_paid * (generation + paid.epochs_trained * epoch)
    if not epochs:
        best = round(TRAINING_PER_GENERATION * generation / epoch)
        default = RecipeSettings(recipe=job.settings.recipe).epochs
        while_prompts_last = paid.epochs or max(1, min(best, default, MAX_EPOCHS))
        on_all_prompts = math.floor((hours - generation) / epoch)
        epochs = max(while_prompts_last, min(on_all_prompts, MAX_EPOCHS))
    whole_job = generation + epochs * epoch
    share = min(1, hours / whole_job)
    if share_paid and paid.epochs_trained:  # a growth also replays a share of the new rows or of the old, the fewer
        replay = REPLAYED_SHARE * epoch
        added = max(affordable / (whole_job + replay), (affordable - share_paid * replay) / whole_job)
        share = min(share, share_paid + added)
    return Size(share, epochs, share * whole_job)


def for_quoting(job: JobSize) -> JobSize:
    """Return the job cut to a size that no offer is too slow for, since only their rates and prices matter."""
    share = min(1, QUOTED_TOKENS / job.epoch_tokens)
    data = replace(job.data, answer_tokens=share * job.answer_tokens, epoch_tokens=share * job.epoch_tokens)
    return replace(job, data=data, settings=job.settings.replace(deadline=None))


def sized_settings(
    job: JobSize, quotes: Sequence[Quote], dollars_left: float, epochs: int | None, paid: PaidFor
) -> tuple[Sized, Reason]:
    """Return the settings that make the most of the budget on any of the offers, and the reason to print."""
    money = PLANNED_SHARE * dollars_left
    prompts = job.data.prompts
    sizes = [size_for(job, quote, money, epochs, paid) for quote in quotes]
    size = max(sizes, key=lambda size: size.share * size.epochs)
    limit = math.floor(size.share * prompts) if prompts else None
    if limit is not None and (paid.prompts or limit >= min(MIN_PROMPTS, prompts or 0)):
        limit = max(limit, paid.prompts)
        settings: Sized = {"limit": limit, "epochs": size.epochs}
        choice = f"{limit:,} of {counted(prompts or 0, 'prompt')}, {counted(size.epochs, 'epoch')}"
    elif limit is None and size.share == 1:
        settings = {"epochs": size.epochs}
        choice = counted(size.epochs, "epoch")
    elif limit is None and not epochs and size.hours >= MIN_TRAINING_HOURS:
        settings = {"train_hours": round(size.hours, 2)}
        choice = f"{size.share:.0%} of an epoch"
    else:
        startup = min(quote.upfront + quote.hourly * quote.startup_hours for quote in quotes)
        raise UserError(
            f"--budget buys too little of this job: starting a pod alone costs {dollars(startup)}. Raise it."
        )
    return settings, Reason(
        topic="budget", choice=choice, why=f"what {dollars(money)} buys; a fifth is kept in reserve"
    )
