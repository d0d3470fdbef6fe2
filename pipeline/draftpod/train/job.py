"""What the supervising process asks of the workers, and what they report back.

Workers use local files alone. Only the supervisor talks to the store and to the terminal.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from draftpod.errors import DraftpodError, UserError
from draftpod.machine.cluster import Cluster
from draftpod.model.shape import DrafterShape, wide_precision
from draftpod.plan.train import TrainPlan
from draftpod.settings import Frozen, Recipe
from draftpod.train.acceptance import Acceptance

MOST_WAITING_EXPORTS = 2  # for the store; the one after a run's last step is made in any case


class Fp8RefusedError(DraftpodError):
    """The job needs a new plan, without fp8."""


class Seat(Frozen):
    node: int
    target: bool
    drafter: bool


class Job(Frozen):
    folder: Path
    model: Path
    corpus: Path
    identity: str = ""
    """Of the target and the corpus, whose paths may differ from node to node."""
    drafter: DrafterShape
    recipe: Recipe
    seed: int
    plan: TrainPlan
    cluster: Cluster = Cluster()
    agreed_seats: tuple[Seat, ...] = ()
    mig: bool = False
    total_steps: int
    """0 for a job that only evaluates."""
    warm_up_from: int = 0
    """Above 0 in a run that had finished there, and was continued."""
    first_step: int = 0
    start_from: Path | None = None
    """A checkpoint or, at step 0, an exported drafter."""
    start_shape: DrafterShape | None = None
    """That drafter's, if it may lack parts of this one."""
    eval_steps: int | None = None
    """None for a job that evaluates nothing."""
    acceptance_to_beat: float = 0
    checkpoint_seconds: float | None = None
    """None for a job that saves nothing."""
    random_weights: bool = False
    profiles_last: bool = False
    rehearsal: Literal["target", "drafter"] | None = None
    """The role to time, in place of training."""

    @property
    def seats(self) -> tuple[Seat, ...]:
        """One for each rank: of this node until the nodes have met, and then of all."""
        processes = self.plan.arrangement.processes
        own = (Seat(node=self.cluster.rank, target=one.target, drafter=one.drafter) for one in processes)
        return self.agreed_seats or tuple(own)

    @property
    def needs_torchrun(self) -> bool:
        return self.cluster.nodes > 1 or len(self.seats) > 1

    @property
    def save_request(self) -> Path:
        """The supervisor creates this file to have a checkpoint written after the present step."""
        return self.folder / "save-now"

    def evaluates_after(self, step: int) -> bool:
        return self.eval_steps is not None and (step % self.eval_steps == 0 or step == self.total_steps)

    def report(self, event: "Event") -> None:
        file = os.open(self.folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, event.model_dump_json().encode() + b"\n")  # one append, so that processes cannot interleave
        os.close(file)


def agree(own: Job, of_each_rank: Sequence[Job]) -> Job:
    """Each node has planned for its own hardware. All else must be the same, and the first knows where to resume."""

    def essentials(job: Job) -> dict[str, object]:
        recipe = job.recipe.model_dump(exclude={"data", "init", "epochs"})
        return {
            "model and data": job.identity,
            "drafter": job.drafter,
            "seed": job.seed,
            "precision": wide_precision(job.plan.precision),
        } | recipe

    jobs = list({job.cluster.rank: job for job in of_each_rank}.values())
    for job in jobs:
        for name, value in essentials(job).items():
            if value != (expected := essentials(jobs[0])[name]):
                raise UserError(
                    f"The nodes differ in {name}: {expected} on node 0, {value} on node {job.cluster.rank}."
                )
    plan = own.plan.model_copy(update={"pack_tokens": min(job.plan.pack_tokens for job in jobs)})
    seats = tuple(seat for job in jobs for seat in job.seats)
    course = jobs[0].model_dump(include={"total_steps", "warm_up_from", "first_step"})
    return own.model_copy(update={"plan": plan, "agreed_seats": seats} | course)


class Noted(Frozen):
    kind: Literal["noted"] = "noted"
    topic: str
    text: str
    reason: str


class Ready(Frozen):
    kind: Literal["ready"] = "ready"
    first_step: int
    total_steps: int


class Timed(Frozen):
    kind: Literal["timed"] = "timed"
    tokens_per_second: float


class Stepped(Frozen):
    kind: Literal["stepped"] = "stepped"
    step: int
    loss: float | None
    """None when the step was skipped for a gradient that was not finite."""
    gradient_norm: float | None
    learning_rate: float
    tokens: int
    seconds: float
    peak_bytes: int


class Profiled(Frozen):
    kind: Literal["profiled"] = "profiled"
    seconds: dict[str, float]
    kernels: list[tuple[str, float]]
    matmul_flops: float
    """What the card sustains in nothing but large matmuls."""


class Evaluated(Acceptance):
    kind: Literal["evaluated"] = "evaluated"
    step: int
    as_served: bool
    """Whether the weights were rounded as in the export, and the target was not in fp8."""


class Saved(Frozen):
    kind: Literal["saved"] = "saved"
    step: int
    folder: Path


class Exported(Frozen):
    kind: Literal["exported"] = "exported"
    step: int
    weights: Path
    evaluation: Evaluated | None


class Finished(Frozen):
    kind: Literal["finished"] = "finished"
    skipped_steps: int


class Failed(Frozen):
    kind: Literal["failed"] = "failed"
    message: str
    exit_code: int = 1
    killed: bool = False
    out_of_gpu_memory: bool = False
    fp8_refused: bool = False
    trace: str = ""


Event = Annotated[
    Noted | Ready | Timed | Profiled | Stepped | Evaluated | Saved | Exported | Finished | Failed,
    Field(discriminator="kind"),
]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)


class Inbox:
    def __init__(self, job: Job) -> None:
        self._path, self._read_bytes = job.folder / "events", 0
        self._path.write_bytes(b"")

    def new_events(self) -> Iterator[Event]:
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        return map(EVENT.validate_json, lines)
