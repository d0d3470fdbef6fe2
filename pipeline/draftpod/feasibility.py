"""The one check that a job can finish, made before anything is rented, fetched or generated.

It needs no torch and no weights, so every command gives the same answer on a laptop as on a pod.
"""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftpod.errors import InfeasibleJobError, UserError
from draftpod.machine.hardware import Machine
from draftpod.machine.scratch import scratch_folder
from draftpod.model.chat import Chat
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import ModelFiles, find_model, model_of_run
from draftpod.model.pretrained_drafter import PretrainedDrafter
from draftpod.model.target.shape import TargetShape
from draftpod.model.target.trainable import UntrainableTargetError, trainable_target, unserved_architecture
from draftpod.model.target.twin import check_twins
from draftpod.plan.reason import Reasons
from draftpod.plan.window import WINDOW_STEP, fit_window
from draftpod.plan.workload import typical_answer
from draftpod.run import paths
from draftpod.run.record import ModelRecord, Run
from draftpod.settings import Settings

if TYPE_CHECKING:  # the readers import pyarrow, which a command that reads no data should not wait for
    from draftpod.data.estimate import RowEstimate

MAX_LENGTH = "max_length"
ALLOW_UNTRAINABLE = "To have it answer the prompts all the same, with no drafter to follow, add --allow-untrainable."


@dataclass(frozen=True)
class CheckedJob:
    """A job whose target and drafter training would accept, on a machine that is large enough."""

    model: ModelFiles
    target: TargetShape
    drafter: DrafterShape | None
    """None for a job that does not train. A new drafter's mask token is not chosen yet."""
    init: PretrainedDrafter | None
    """Only until training has begun."""
    max_length: int
    """The longest row that training will take, unless a machine lowers the default."""
    generation_limit: int | None
    """The longest row that generation may make. None in a run that began without a limit."""


def check_feasibility(settings: Settings, run: Run | None, trains: bool) -> CheckedJob:
    """Refuse a job that cannot end in a drafter. Generation alone is held to that too: its answers are for training.

    `settings` already hold what the run remembers.
    """
    data_run = _data_run(settings) if trains else None
    model = _find_target(settings, run, data_run)
    target = _check_target(model, settings, run, trains)
    drafter = init = None
    if trains:
        drafter, init = _find_drafter(settings, run, model, target)
    max_length = _max_length(settings, run, data_run or run)
    return CheckedJob(model, target, drafter, init, max_length, _generation_limit(run, max_length))


def check_prompts(
    settings: Settings, job: CheckedJob, run: Run | None, mean_answer: int | None = None
) -> "RowEstimate":
    """Read the prompts, refuse them if hardly any can be answered, and estimate the rows that they will become."""
    from draftpod.data.estimate import estimate_rows
    from draftpod.data.prompts import Prompts
    from draftpod.data.readers.sources import Source

    with scratch_folder(settings.scratch) as scratch:
        prompts = Prompts.open(Source(settings.prompts or ""), settings, scratch, run, job.model)
    chat = None
    if job.model.has_tokenizer:
        chat = Chat(job.model, settings.thinking)
        prompts.try_on(chat, job.target.context, job.generation_limit)
    answer_tokens = None if settings.answers == "recorded" else mean_answer or typical_answer(settings)
    return estimate_rows(prompts, chat, answer_tokens, min(job.target.context, job.generation_limit or sys.maxsize))


def with_fitted_window(settings: Settings, job: CheckedJob, machine: Machine, nodes: int, reasons: Reasons) -> Settings:
    """Return the settings with the --max-length that training on this machine will use. One that was set stays."""
    assert job.drafter is not None
    if MAX_LENGTH in settings.model_fields_set:
        return settings
    window = fit_window(machine, job.target, job.drafter, settings, job.max_length, nodes)
    if window < job.max_length:
        fills_pack = settings.pack_tokens and window + WINDOW_STEP > settings.pack_tokens
        why = "a row has to fit in --pack-tokens" if fills_pack else "training on longer ones would not fit here"
        reasons.add("rows", f"up to {window:,} tokens", why)
    return settings.replace(max_length=window)


def pin_generation_limit(run: Run, job: CheckedJob) -> None:
    """Have a run whose generation is about to begin remember how long its rows may be."""
    if not run.has_begun("generate"):
        run.pin("generate", max_length=job.generation_limit)


def _data_run(settings: Settings) -> Run | None:
    """Return the run that --data names, if it names one."""
    if not settings.data:
        return None
    from draftpod.data.tokenized import answered_run

    return answered_run(settings.data)


def _find_target(settings: Settings, run: Run | None, data_run: Run | None) -> ModelFiles:
    """Find the model that is named, or else the run's, or else the one that wrote the answers of --data."""
    answered_by = data_run and data_run.record.model
    if run and run.record.model:
        model = model_of_run(run, settings)
    elif answered_by and settings.model in (None, answered_by.name):
        model = find_model(answered_by.name, settings.revision or answered_by.revision)
    else:
        model = find_model(settings.model, settings.revision)
    if answered_by and answered_by.revision != model.revision and not (run and run.has_begun("train")):
        check_twins(_find_author(answered_by, settings), model, settings.data or "")
    if run:
        run.record.model = model.record
    return model


def _find_author(record: ModelRecord, settings: Settings) -> ModelFiles:
    """Find the model that wrote the answers of --data, to compare the target with it."""
    try:
        return find_model(record.name, record.revision)
    except UserError as error:
        raise UserError(
            f"The answers in {settings.data} are another model's: {record.name}. Its config and tokenizer are needed "
            f"to tell whether the target is the same model in another quantization.\n{error}"
        ) from None


def _check_target(model: ModelFiles, settings: Settings, run: Run | None, trains: bool) -> TargetShape:
    has_begun = run is not None and (run.has_begun("generate") or run.has_begun("train"))
    if not trains and (settings.allow_untrainable or has_begun):
        return TargetShape.from_model(model)
    try:
        target = trainable_target(model)
    except UntrainableTargetError as error:
        if trains:
            raise
        raise InfeasibleJobError(f"{error}\n{ALLOW_UNTRAINABLE}") from None
    architecture = unserved_architecture(model)
    if architecture and not (has_begun or settings.allow_unservable):
        raise InfeasibleJobError(
            f"SGLang 0.5.23 cannot serve a DFlash drafter for {model.name}, which is a {architecture}.\n"
            "To train one all the same, for a server that can, add --allow-unservable."
        )
    return target


def _find_drafter(
    settings: Settings, run: Run | None, model: ModelFiles, target: TargetShape
) -> tuple[DrafterShape, PretrainedDrafter | None]:
    """Take the drafter's shape from the run, from --init, or from the settings."""
    if run and (pinned := run.record.train.identity.get("drafter")):  # the defaults may have changed, or `init` gone
        return run.validated(paths.RUN, pinned, DrafterShape), None
    if settings.init and not (run and run.has_begun("train")):
        init = PretrainedDrafter.find(settings.init, model, target)
        return init.shape_for(settings), init
    return DrafterShape.for_target(target, settings, mask_token=0), None


def _max_length(settings: Settings, run: Run | None, answering_run: Run | None) -> int:
    """Return --max-length as given or as the run remembers it. Its default rises to what generation was allowed."""
    if MAX_LENGTH in settings.model_fields_set:
        return settings.max_length
    if run and MAX_LENGTH in run.record.train.settings:
        return run.with_saved_settings("train", Settings()).max_length
    return max(settings.max_length, _pinned_limit(answering_run) or 0)


def _generation_limit(run: Run | None, max_length: int) -> int | None:
    if not (run and run.has_begun("generate")):
        return max_length
    pinned = _pinned_limit(run)
    return min(pinned, max_length) if pinned else None


def _pinned_limit(run: Run | None) -> int | None:
    pinned = run.record.generate.identity.get(MAX_LENGTH) if run else None
    return pinned if isinstance(pinned, int) and pinned > 0 else None
