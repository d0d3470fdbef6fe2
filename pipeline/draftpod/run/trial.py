"""A trial's report: which steps of a job have worked on one machine, and what the whole job would take there."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from draftpod.console import aligned, dollars, duration
from draftpod.redact import redacted
from draftpod.run import paths
from draftpod.run.record import Stage
from draftpod.run.stored import read_or_none
from draftpod.store.base import Store

StepName = Literal[
    "start", "bucket", "inputs", "health", "nccl", "weights", "generate", "train", "fp8", "export", "serve", "release"
]
StepState = Literal["not run", "running", "passed", "skipped", "failed"]
MAX_NOTE_CHARACTERS = 400
MAX_STEPS = 32
Figure = Annotated[float, Field(ge=0, lt=1e9)]


def _one_line(text: object) -> object:
    return " ".join(redacted(text).split())[:MAX_NOTE_CHARACTERS] if isinstance(text, str) else text


class TrialStep(BaseModel):
    model_config = ConfigDict(validate_assignment=True)

    name: StepName
    state: StepState = "not run"
    note: Annotated[str, BeforeValidator(_one_line)] = ""
    seconds: Figure = 0


class TrialReport(BaseModel):
    """What a trial has found so far. A rented host writes it, so each value is bounded."""

    steps: list[TrialStep] = Field(min_length=1, max_length=MAX_STEPS)
    rates: dict[Stage, Figure] = {}
    """Tokens a second."""
    answer_tokens: Figure | None = None
    """The mean length of the target's answers."""
    answers_key: str = Field("", max_length=MAX_NOTE_CHARACTERS)
    """The model and the settings that gave that length."""
    answers_were_cut: bool = False
    """Whether the trial ended answers that the job would let go on. That length is then only a lower bound."""
    job_hours: Figure | None = None
    """For the whole job on this machine, at those rates and that length."""
    job_dollars: Figure | None = None

    @classmethod
    def read(cls, store: Store, name: str) -> Self | None:
        return read_or_none(store, paths.trial_report(name), cls)

    @property
    def has_passed(self) -> bool:
        return all(step.state in ("passed", "skipped") for step in self.steps)

    @property
    def first_failure(self) -> TrialStep | None:
        return next((step for step in self.steps if step.state == "failed"), None)

    def lines(self) -> list[str]:
        lines = []
        for step in self.steps:
            state = "FAILED" if step.state == "failed" else step.state
            took = f" in {duration(step.seconds)}" if step.seconds >= 1 else ""
            lines.append(aligned(step.name, state + took, step.note))
        if self.job_hours is not None:
            cost = f" and {dollars(self.job_dollars)}" if self.job_dollars else ""
            basis = "the whole job on this machine, at the measured rates"
            if self.answer_tokens:
                basis += f", with answers of {self.answer_tokens:,.0f} tokens"
            if self.answers_were_cut:
                basis += "; the trial cut some answers short, so it may take more"
            lines.append(aligned("job", duration(self.job_hours * 3600) + cost, basis))
        return lines


def trial_name(provider: str, pod: str) -> str:
    """Name a rented pod's trial."""
    return f"{provider}-{pod}"
