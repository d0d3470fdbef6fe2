"""What the supervising process asks of the workers.

Workers use local files alone. Only the supervisor talks to the store and to the terminal.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from draftpod.errors import DraftpodError, UserError
from draftpod.machine.cluster import Cluster
from draftpod.model.chat import Sampling
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.shape import activation_precision
from draftpod.plan.train_plan import TrainPlan
from draftpod.settings import Frozen, RecipeSettings
from draftpod.settings.recipes import RECIPES, Recipe
from draftpod.train.protocol.acceptance import samples_drafts
from draftpod.train.protocol.events import Event, append_event

NEARLY_GREEDY = 0.25  # a temperature
SAVE_REQUEST = "save-now"
MAX_WAITING_EXPORTS = 2  # for the store; the one after a run's last step is made in any case
SCHEDULE_FIELDS = {
    "total_steps",
    "warm_up_from",
    "wind_down_from",
    "planned_steps",
    "first_export_step",
    "late_eval_step",
    "growth_steps",
    "first_step",
}


class Fp8RefusedError(DraftpodError):
    """The job needs a new plan, without fp8."""


class RankRole(Frozen):
    """Where a rank is, and which models it runs."""

    node: int
    target: bool
    drafter: bool
    later_stages: int = 0
    """The ranks after it that run later layers of the same target."""


class WorkerJob(Frozen):
    """All that a worker process is told."""

    task: Literal["train", "evaluate", "calibrate_target", "calibrate_drafter"] = "train"
    folder: Path
    """For the events, checkpoints and exports."""
    model: Path
    corpus: Path
    identity: str = ""
    """Of the target and the corpus, whose paths may differ from node to node."""
    drafter: DrafterShape
    settings: RecipeSettings
    soft_labels: bool = False
    sampling: Sampling = Sampling(temperature=0)
    """How the target wrote the rows, and so how an evaluation takes it to be served."""
    seed: int
    plan: TrainPlan
    cluster: Cluster = Cluster()
    cluster_roles: tuple[RankRole, ...] = ()
    mig: bool = False
    total_steps: int = 0
    warm_up_from: int = 0
    """Above 0 in a run that had finished there, and was continued."""
    wind_down_from: int | None = None
    """In a run that ends early, the step from which the rate falls straight to zero."""
    planned_steps: int | None = None
    """Where such a run would have ended, which decides the rate up to that step."""
    first_export_step: int | None = None
    late_eval_step: int | None = None
    growth_steps: tuple[int, ...] = ()
    """The step from which the rows of each growth are trained on."""
    first_step: int = 0
    start_from: Path | None = None
    """A checkpoint or, at step 0, an exported drafter."""
    start_shape: DrafterShape | None = None
    """That drafter's, if it may lack parts of this one."""
    eval_steps: int | None = None
    """None for a job that evaluates nothing."""
    acceptance_to_beat: float = 0
    saves: bool = False
    """Whether it writes checkpoints and exports."""
    random_weights: bool = False
    profile_last_step: bool = False

    @property
    def recipe(self) -> Recipe:
        """The settings' recipe, with the labels that suit these rows."""
        recipe = RECIPES[self.settings.recipe]
        if not (self.soft_labels and recipe.soft_labels):
            return replace(recipe, soft_labels=None)
        is_greedy = self.sampling.temperature <= NEARLY_GREEDY or not samples_drafts(self.drafter, self.sampling)
        if is_greedy and (temperature := recipe.greedy_label_temperature):
            return replace(recipe, soft_labels=replace(recipe.soft_labels, temperature=temperature))
        return recipe

    @property
    def roles(self) -> tuple[RankRole, ...]:
        """One for each rank: of this node until the nodes have met, and then of all."""
        last_stage = self.plan.target_group_size - 1
        own = (
            RankRole(
                node=self.cluster.rank,
                target=process.target,
                drafter=process.drafter,
                later_stages=last_stage - process.stage if process.target else 0,
            )
            for process in self.plan.arrangement.processes
        )
        return self.cluster_roles or tuple(own)

    @property
    def has_steps_left(self) -> bool:
        return self.first_step < self.total_steps

    @property
    def needs_torchrun(self) -> bool:
        return self.cluster.nodes > 1 or len(self.roles) > 1

    @property
    def save_request(self) -> Path:
        """The supervisor creates this file to have a checkpoint written after the present step."""
        return self.folder / SAVE_REQUEST

    def evaluates_after(self, step: int) -> bool:
        if self.eval_steps is None:
            return False
        return step % self.eval_steps == 0 or step in (self.first_export_step, self.late_eval_step, self.total_steps)

    def report(self, event: Event) -> None:
        append_event(self.folder, event)


def merge_node_jobs(own: WorkerJob, jobs_by_rank: Sequence[WorkerJob]) -> WorkerJob:
    """Returns this node's job as part of the cluster's, and refuses nodes that would train different things.

    Each node has planned for its own hardware. Only the first knows where to resume.
    """

    def shared_values(job: WorkerJob) -> dict[str, object]:
        recipe = job.settings.model_dump(exclude={"data", "init", "epochs", "early_stopping"})
        return {
            "model and data": job.identity,
            "drafter": job.drafter,
            "seed": job.seed,
            "precision": activation_precision(job.plan.precision),
        } | recipe

    jobs = list({job.cluster.rank: job for job in jobs_by_rank}.values())
    expected = shared_values(jobs[0])
    for job in jobs:
        for name, value in shared_values(job).items():
            if value != expected[name]:
                raise UserError(
                    f"The nodes differ in {name}: {expected[name]} on node 0, {value} on node {job.cluster.rank}."
                )
    plan = own.plan.model_copy(update={"pack_tokens": min(job.plan.pack_tokens for job in jobs)})
    roles = tuple(role for job in jobs for role in job.roles)
    schedule = jobs[0].model_dump(include=SCHEDULE_FIELDS)
    return own.model_copy(update={"plan": plan, "cluster_roles": roles} | schedule)
