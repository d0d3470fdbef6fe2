"""How a host performs: the check of its speed, and the measurements that go into a rented pod's record."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from draftpod.console import say
from draftpod.errors import UnfitHostError
from draftpod.plan.generate import GeneratePlan
from draftpod.plan.rates import time_and_cost
from draftpod.plan.train_plan import TrainPlan
from draftpod.settings import HostSettings, Precision

MEASUREMENTS_VARIABLE = "POD_MEASUREMENTS_FILE"  # an entrypoint sets it for its work
Name = Annotated[str, BeforeValidator(lambda text: text[:200] if isinstance(text, str) else text)]
Amount = Annotated[float, Field(ge=0, lt=1e9)]
PlanChoices = dict[str, int | Name | list[int]]


class StageMeasurement(BaseModel):
    """A stage's rate on one host, and the plan that gave it."""

    tokens_per_second: Annotated[Amount, Field(gt=1e-6)]
    precision: Precision
    plan: PlanChoices = Field({}, max_length=16)
    """As the settings that would repeat it."""


class HostMeasurements(BaseModel):
    """What the work finds out about its host. A host can forge these, so each value is bounded."""

    model_config = ConfigDict(allow_inf_nan=False)

    gpu: Name | None = None
    gpus: int = Field(0, ge=0, le=1024)
    model: Name | None = None
    download: Amount | None = None
    """In MB/s."""
    generate: StageMeasurement | None = None
    train: StageMeasurement | None = None


def record_measurements(measurements: HostMeasurements) -> None:
    """Pass measurements to the pod's entrypoint, if there is one."""
    if path := os.environ.get(MEASUREMENTS_VARIABLE):
        with Path(path).open("a") as file:
            file.write(measurements.model_dump_json(exclude_unset=True) + "\n")


def record_rate(tokens_per_second: float, plan: GeneratePlan | TrainPlan) -> None:
    """Pass a stage's measured rate and its plan to the pod's entrypoint."""
    choices: PlanChoices
    if isinstance(plan, GeneratePlan):
        stage = "generate"
        choices = {"streams": plan.streams, "server_gpus": max(map(len, plan.servers), default=0)}
    else:
        stage = "train"
        choices = {"workers": plan.host.workers, "loaders": plan.host.loaders}
        choices |= plan.model_dump(include={"layout", "target_gpus", "drafter_gpus", "chunk_anchors", "buffer_depth"})
    measured = StageMeasurement(tokens_per_second=tokens_per_second, precision=plan.precision, plan=choices)
    record_measurements(HostMeasurements.model_validate({stage: measured}))


def check_rate(tokens_per_second: float, tokens_left: float, settings: HostSettings) -> None:
    """Print the measured rate with the time and cost to go, and refuse a host below --min-rate."""
    to_go = time_and_cost(tokens_left / tokens_per_second, settings.price)
    say("rate", f"{tokens_per_second:,.0f} tok/s measured", f"{to_go} to go")
    if settings.min_rate and tokens_per_second < settings.min_rate:
        raise UnfitHostError(
            f"This host does {tokens_per_second:,.0f} tok/s, and --min-rate is {settings.min_rate:,.0f}. "
            "Start again on another host."
        )
