"""What a whole job would cost on an offer, which is how offers are ranked."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, get_args

from pydantic import BaseModel, Field

from draftpod.console import dollars, duration
from draftpod.errors import UnfitHostError, UserError
from draftpod.fleet.pricing.host_history import HostHistory, PastPod, RateBasis
from draftpod.fleet.pricing.job_size import JobSize
from draftpod.plan.checkpoints import CHECKPOINT_BYTES_PER_PARAMETER, checkpoint_interval
from draftpod.plan.generate import GeneratePlan, plan_generation
from draftpod.plan.overrides import with_machine_overrides
from draftpod.plan.reason import Reason, Reasons
from draftpod.plan.train import plan_training
from draftpod.plan.train_plan import TrainPlan
from draftpod.providers.types import Offer
from draftpod.run.record import Stage
from draftpod.settings import json_keys

DEFAULT_CAP_RATIO = 2  # to the estimate
HOURS_PER_WEEK = 168
IMAGE_BYTES = 10e9
STARTUP_SECONDS = 600  # a guess at checking the host, loading and compiling
TRIAL_WORK_SECONDS = 600  # a guess at a few answers and steps, the export, and a server with the drafter
HOURS_OF_WORK_PER_OUTBID = 6  # a guess: Vast publishes no such figure
DEFAULT_MB_PER_SECOND = 200
MIN_MB_PER_SECOND = 1
MAX_MB_PER_SECOND = 1000
STORED_BYTES_PER_TOKEN = 4
SHOWN_RECORDS = 5
SHOWN_TOPICS = ("precision", "servers", "streams", "decoding", "cheaper", "layout", "pieces")


class Rate(BaseModel):
    """A stage's speed on an offer, and where the figure comes from."""

    tokens_per_second: float
    basis: RateBasis


class Quote(Offer):
    """An offer, with the time and cost of the whole job on it."""

    model_config = json_keys(recent_failures="setbacks")

    hours: float
    dollars: float
    dollars_per_million_tokens: float
    basis: RateBasis
    """That of the least certain stage."""
    rates: dict[Stage, Rate]
    hourly: float
    """The price, and the traffic of checkpoints."""
    upfront: float
    """The traffic that does not depend on the time: image, weights and rows."""
    startup_hours: float
    """Of `hours`, for downloads, loading and compiling."""
    restarts: float
    """How often an interruptible offer is expected to be outbid. `hours` and `dollars` allow for that."""
    recent_failures: int
    records: list[PastPod]
    reasons: dict[Stage, list[Reason]] = Field(exclude=True)

    @property
    def offer(self) -> Offer:
        return Offer.model_validate(self.model_dump(include=set(Offer.model_fields)))

    def for_trial(self) -> Self:
        """Return the quote for a trial of the job, which is all of its start-up and a little of its work."""
        hours = self.startup_hours + TRIAL_WORK_SECONDS / 3600
        return self.model_copy(update={"hours": hours, "dollars": self.upfront + self.price * hours, "restarts": 0})

    @property
    def expected_cost(self) -> float:
        """The cost for ranking. It is by the token, since --train-hours buys more of them on a faster host.

        Each recent failure there is taken as the risk of paying for the job once more.
        """
        return self.dollars_per_million_tokens * (1 + self.recent_failures)


def rank_offers(offers: Iterable[Offer], job: JobSize, history: HostHistory) -> tuple[list[Quote], Mapping[str, int]]:
    """Return quotes, the cheapest first of those that end in time, and how many offers were dropped for each reason.

    In time is by --deadline, or else within a week. Without --deadline the slower offers follow.
    """
    deadline = job.settings.deadline
    quotes = []
    dropped = Counter[str]()
    last_refusal = ""
    for offer in offers:
        try:
            quote = quote_offer(offer, job, history)
        except (UserError, UnfitHostError) as error:
            dropped["refused by the planner"] += 1
            last_refusal = f"{offer.name}: {error}"
            continue
        if deadline and quote.hours > deadline:
            dropped["too slow for --deadline"] += 1
        elif offer.hours_available and quote.hours > offer.hours_available:
            dropped["not on offer for long enough"] += 1
        else:
            quotes.append(quote)
    if list(dropped) == ["refused by the planner"] and not quotes:
        raise UserError(f"The job fits none of the {dropped.total():,} offers. The last was {last_refusal}")
    quotes.sort(key=lambda quote: (quote.hours > (deadline or HOURS_PER_WEEK), quote.expected_cost))
    return quotes, dropped


def cheapest_and_fastest(quotes: Sequence[Quote]) -> dict[str, Quote]:
    """Return the two ends of the trade between money and time, by those names."""
    if not quotes:
        return {}
    return {
        "cheapest": min(quotes, key=lambda quote: quote.dollars_per_million_tokens),
        "fastest": min(quotes, key=lambda quote: (quote.hours, quote.dollars)),
    }


def describe_quotes(quotes: Mapping[str, Quote]) -> Reasons:
    lines = Reasons()
    for topic, quote in quotes.items():
        lines.add(topic, quote.name, f"{duration(quote.hours * 3600)} and {dollars(quote.dollars)}")
    return lines


def quote_offer(offer: Offer, job: JobSize, history: HostHistory) -> Quote:
    """Plan the job on the offer and price it. It raises if the planner refuses the machine."""
    plans = _plan_stages(offer, job)
    rates: dict[Stage, Rate] = {}
    for stage, plan in plans.items():
        estimate = (plan.tokens_per_second or 1) * offer.edition_share
        rate, basis = history.rate(offer, job.model.name, stage, plan.precision == "fp8", estimate)
        rates[stage] = Rate(tokens_per_second=rate, basis=basis)
    stage_hours = {stage: job.seconds(stage, rate.tokens_per_second) / 3600 for stage, rate in rates.items()}
    tokens = sum(job.tokens(stage, rate.tokens_per_second) for stage, rate in rates.items())

    download_bytes, upload_bytes = _one_time_traffic(job)
    download_seconds = download_bytes / _bytes_per_second(history.download_speed(offer) or offer.download)
    startup_hours = (download_seconds + STARTUP_SECONDS * job.starts) / 3600
    work_hours = sum(stage_hours.values())
    hours = startup_hours + work_hours
    upfront = (download_bytes * offer.download_price + upload_bytes * offer.upload_price) / 1e9
    checkpoints_hourly = _hourly_checkpoint_cost(offer, job)
    cost = upfront + offer.price * hours + checkpoints_hourly * stage_hours.get("train", 0)
    restarts = work_hours / HOURS_OF_WORK_PER_OUTBID if offer.bid else 0
    if restarts:
        lost_hours = restarts * startup_hours + _redone_hours(offer, job, stage_hours.get("train", 0))
        hours += lost_hours
        cost += restarts * upfront + offer.price * lost_hours
    return Quote(
        **offer.model_dump(),
        hours=hours,
        dollars=cost,
        dollars_per_million_tokens=cost / tokens * 1e6,
        basis=min((rate.basis for rate in rates.values()), key=get_args(RateBasis).index),
        rates=rates,
        hourly=offer.price + checkpoints_hourly,
        upfront=upfront,
        startup_hours=startup_hours,
        restarts=restarts,
        recent_failures=history.recent_failures(offer),
        records=history.on_host(offer)[:SHOWN_RECORDS],
        reasons={
            stage: [reason for reason in plan.reasons if reason.topic in SHOWN_TOPICS] for stage, plan in plans.items()
        },
    )


def _plan_stages(offer: Offer, job: JobSize) -> dict[Stage, GeneratePlan | TrainPlan]:
    machine = offer.machine()
    # What is rented is the cards, so it is they that are priced, even for a trial that leaves them idle.
    on_the_gpus = {"device": None, "engine": None, "server_url": ()}
    settings = with_machine_overrides(machine, job.settings).model_copy(update=on_the_gpus | {"price": offer.price})
    plans: dict[Stage, GeneratePlan | TrainPlan] = {}
    if "generate" in job.stages:
        tokens = job.tokens("generate")
        plans["generate"] = plan_generation(machine, job.target, settings, tokens, job.speculation, job.request_lengths)
    if "train" in job.stages:
        plans["train"] = plan_training(machine, job.workload, settings)
    return plans


def _one_time_traffic(job: JobSize) -> tuple[float, float]:
    """Return the bytes that a pod downloads and uploads however long it runs."""
    row_bytes = STORED_BYTES_PER_TOKEN * job.epoch_tokens
    download_bytes = IMAGE_BYTES + job.weight_bytes
    upload_bytes = 0.0
    if "generate" in job.stages:
        upload_bytes += row_bytes
    if "train" in job.stages:
        download_bytes += row_bytes
        upload_bytes += _checkpoint_bytes(job)
        if job.resumes_training:
            download_bytes += _checkpoint_bytes(job)
    return download_bytes, upload_bytes


def _hourly_checkpoint_cost(offer: Offer, job: JobSize) -> float:
    """Price the checkpoints' traffic at the shortest interval that training would choose."""
    if "train" not in job.stages:
        return 0
    return _checkpoint_bytes(job) / 1e9 * offer.upload_price * 3600 / max(1, _checkpoint_interval(offer, job))


def _redone_hours(offer: Offer, job: JobSize, train_hours: float) -> float:
    """Return the training that being outbid undoes: each time, half of the time between checkpoints."""
    if not train_hours:
        return 0
    return train_hours / HOURS_OF_WORK_PER_OUTBID * _checkpoint_interval(offer, job) / 2 / 3600


def _checkpoint_interval(offer: Offer, job: JobSize) -> float:
    upload_seconds = _checkpoint_bytes(job) / _bytes_per_second(offer.upload)
    return checkpoint_interval(job.settings.checkpoint_minutes, upload_seconds)


def _checkpoint_bytes(job: JobSize) -> int:
    return CHECKPOINT_BYTES_PER_PARAMETER * job.workload.drafter.parameters


def _bytes_per_second(mb_per_second: float | None) -> float:
    return 1e6 * min(max(mb_per_second or DEFAULT_MB_PER_SECOND, MIN_MB_PER_SECOND), MAX_MB_PER_SECOND)
