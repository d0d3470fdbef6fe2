"""Measures a drafter on rows of a run that it has not trained on. It writes nothing."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from draftpod.console import counted, say
from draftpod.errors import UserError
from draftpod.machine.cluster import Cluster
from draftpod.machine.hardware import Machine
from draftpod.model.chat import Sampling
from draftpod.model.pretrained_drafter import PretrainedDrafter
from draftpod.model.tensor_shapes import fetch_for_training
from draftpod.plan.train import PlanFeedback
from draftpod.plan.train_plan import TrainPlan
from draftpod.run.record import Run
from draftpod.settings import RecipeSettings, Settings, TrainPlacement
from draftpod.train.dataset.corpus import MAX_HELD_OUT, Corpus
from draftpod.train.protocol.acceptance import samples_drafts
from draftpod.train.protocol.events import Evaluated
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.supervisor.attempts import Attempts
from draftpod.train.supervisor.inputs import Inputs, Models
from draftpod.workspace import Workspace, open_workspace


def evaluate(run: Run, settings: Settings, machine: Machine, conversations: int = MAX_HELD_OUT) -> Evaluated:
    """Evaluates on the rows that the run holds out or, if it has not trained, on that many of its conversations."""
    inputs = evaluation_inputs(run, settings, conversations)
    settings = inputs.settings
    drafter = PretrainedDrafter.find(settings.drafter or run.url, inputs.models.files, inputs.models.target)
    say("drafter", drafter.name, drafter.origin)
    if drafter.config.get("draft_vocab_size") not in (None, drafter.shape.vocab_size):
        say("drafter", "measured on the whole vocabulary", "as --init would start; it was made for a reduced one")
    block_size = settings.served_block_size or drafter.shape.block_size
    models = replace(inputs.models, drafter=drafter.shape.model_copy(update={"block_size": block_size}))
    with open_workspace(machine, settings, models.files, inputs.rows_bytes + models.export_bytes) as workspace:
        corpus = inputs.load_corpus(workspace.scratch)
        if run.has_begun("train"):
            run.pin("train", data=corpus.fingerprint)
        corpus = unseen_rows(drafter, corpus)
        folder = fetch_for_training(drafter, workspace.scratch / "drafter")
        return evaluate_export(workspace, models, corpus, inputs.sampling(), folder)


def evaluation_inputs(run: Run, settings: Settings, conversations: int = MAX_HELD_OUT) -> Inputs:
    """Returns the run's inputs, with its own holdout or, if it has not trained, with that many conversations."""
    if run.has_begun("train"):
        settings = run.with_saved_settings("train", settings)
        if settings.holdout == 0:
            raise UserError(f"{run.url} was trained on all its rows. Name others to measure on with --prompts.")
    else:
        # A config file may hold training's settings, such as other --data.
        ignored = set(RecipeSettings.model_fields) - {"max_length"}
        settings = Settings.model_validate(settings.model_dump(exclude_unset=True, exclude=ignored))
        settings = settings.replace(holdout=conversations, partial=True, quality_gate="report")
    return Inputs(run, settings)


def unseen_rows(drafter: PretrainedDrafter, corpus: Corpus) -> Corpus:
    """Narrows the held-out rows to those that the drafter was not trained on."""
    unseen = drafter.held_out_of(corpus.fingerprint)
    if unseen is None or unseen >= corpus.held_out_conversations:
        return corpus
    if not unseen:
        raise UserError(f"{drafter.name} was trained on all these rows. Name others to measure on with --prompts.")
    say("data", f"only {counted(unseen, 'conversation')}", "the drafter was trained on the others")
    return corpus.with_holdout(unseen)


def evaluate_export(
    workspace: Workspace,
    models: Models,
    corpus: Corpus,
    sampling: Sampling,
    export: Path,
    training_plan: TrainPlan | None = None,
) -> Evaluated:
    """Evaluates an exported drafter, on the target's weights as they will be served and with no matmul in fp8.

    Given `training_plan`, it keeps to those GPUs, but drops training's other choices, which may not fit bf16.
    """
    feedback = PlanFeedback()
    if training_plan:
        feedback = PlanFeedback(keep_gpus=training_plan.arrangement.gpus)
        unpinned = workspace.settings.replace(**dict.fromkeys(TrainPlacement.model_fields))
        workspace = replace(workspace, settings=unpinned)
    workload = replace(
        corpus.workload(models.target, models.drafter, RecipeSettings()),
        evaluates_only=True,
        wants_soft_labels=False,
        served_in_fp8=models.served_in_fp8,
        samples_drafts=samples_drafts(models.drafter, sampling),
    )
    attempts = Attempts(workspace, workload, Cluster(), feedback)

    def job(plan: TrainPlan) -> WorkerJob:
        return WorkerJob(
            task="evaluate",
            folder=workspace.scratch,
            model=workspace.model_folder(),
            corpus=corpus.folder,
            drafter=models.drafter,
            settings=RecipeSettings(),
            sampling=sampling,
            seed=workspace.settings.seed,
            plan=plan,
            start_from=export,
        )

    say("eval", f"replaying {counted(len(corpus.held_out), 'row')}")
    with closing(attempts.events(job)) as events:
        *_, result = (event for event in events if isinstance(event, Evaluated))
    return result
