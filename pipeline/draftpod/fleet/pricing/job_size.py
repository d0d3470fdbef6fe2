"""Estimates how much work a job has left, for a quote or a plan."""

from dataclasses import dataclass, replace
from typing import Self

from draftpod.console import counted
from draftpod.errors import UserError
from draftpod.feasibility import CheckedJob, check_feasibility, check_prompts
from draftpod.fleet.pricing.answer_length import measured_answer
from draftpod.fleet.template import check_role, disk_gigabytes, volume_gigabytes
from draftpod.model.files import ModelFiles
from draftpod.model.speculation import Speculation, speculation_for
from draftpod.model.target.shape import TargetShape
from draftpod.plan.server.spec import RequestLengths
from draftpod.plan.window import MIN_WINDOW
from draftpod.plan.workload import (
    TYPICAL_PROMPT,
    TYPICAL_TOKENS,
    Workload,
    check_training_duration,
    typical_answer,
)
from draftpod.run import paths
from draftpod.run.completion import MAX_EPOCHS, Generated, generation_result, given_epochs, stored_epochs
from draftpod.run.finish import epochs_trained, steps_ahead
from draftpod.run.growth import (
    growths_trained_on,
    has_unstored_growth,
    min_rows_after_growth,
    share_before_growth,
    stored_growths,
)
from draftpod.run.heartbeat import StatusDocument, read_status
from draftpod.run.record import Run, Stage
from draftpod.settings import Settings

MAX_DOCUMENT_BYTES = 2**20
DEFAULT_PROMPTS = 10**6
MAX_TOKENS = 10**14
COMPRESSED_BYTES_PER_TOKEN = 2
UNCOMPRESSED_BYTES_PER_TOKEN = 5
ROWS_THAT_MUST_FIT = 0.95  # a rare long row is no reason to rent larger GPUs: it is left unanswered


@dataclass(frozen=True)
class DataSize:
    """The tokens of a whole job, and the lengths of its rows as far as they are known."""

    answer_tokens: float
    """To generate in all, which is 0 for a job that only trains."""
    epoch_tokens: float
    basis: str
    """Where the size came from."""
    longest_row: int
    """The longest row that a machine must have the memory to train on."""
    mean_row: float | None = None
    mean_prompt: float | None = None
    prompts: int | None = None
    """The rows of the source, if it has been read."""


@dataclass(frozen=True)
class JobSize:
    """A job that has passed `check_feasibility`, with the work that it has left."""

    settings: Settings
    """With what the run remembers."""
    checked: CheckedJob
    data: DataSize
    asked_epochs: int | None
    epochs_left: float | None
    """None while --train-hours has yet to be turned into steps."""
    speculation: Speculation | None
    share_generated: float = 0
    resumes_training: bool = False
    growths: int = 0
    """How often the run has grown, counting a growth that this job is about to store."""
    share_before_growth: float = 0
    """Of the prompts, those that were answered and trained on before it."""

    @classmethod
    def from_settings(cls, given: Settings, run: Run | None, measured_in: Run | None = None) -> Self:
        """Check the job that these settings describe, and size it.

        The length of its answers is taken from `measured_in` or the run, if that has measured it.
        """
        check_role(given)
        if not (run and run.has_begun("train")):
            check_training_duration(given)
        settings = run.with_saved_settings("train", run.with_saved_settings("generate", given)) if run else given
        checked = check_feasibility(settings, run, trains=settings.role == "train")
        if checked.init and checked.drafter:
            settings = settings.replace(**checked.drafter.as_settings)
        measured_in = measured_in or run
        mean_answer = measured_answer(measured_in, checked.model, settings) if measured_in else None
        data = _data_size(settings, checked, run, mean_answer)
        job = cls(
            settings,
            checked,
            data,
            asked_epochs=given_epochs(given),
            epochs_left=None if settings.train_hours else min(settings.epochs, MAX_EPOCHS),
            speculation=speculation_for(settings, checked.model, checked.target) if data.answer_tokens else None,
        )
        if not run:
            return job
        job = replace(job, growths=len(run.record.generate.earlier), share_before_growth=share_before_growth(run))
        return job.caught_up(run)

    def caught_up(self, run: Run) -> Self:
        """Return the job less what the run has done by now."""
        job = self
        is_growth_stored = not self.growths or stored_growths(run) >= self.growths
        if self.answer_tokens and is_growth_stored and (generated := run.read(paths.GENERATED, Generated)):
            job = replace(job, data=replace(self.data, answer_tokens=0, epoch_tokens=_bounded(generated.tokens)))
        status = read_status(run.store)
        progress = status and status.progress
        is_growing = self.share_before_growth > 0 and growths_trained_on(run) < self.growths
        if is_growing:
            added = self._epochs_after_growth(run)
            job = replace(job, share_generated=self.share_before_growth, epochs_left=added, resumes_training=True)
        if not (status and progress and is_growth_stored) or not 0 <= progress.done <= progress.total > 0:
            return job
        share = progress.done / progress.total
        if progress.unit == "prompt":
            return replace(job, share_generated=share)
        if progress.unit == "step" and not is_growing:
            steps_left, planned_steps = steps_ahead(run.store, progress.done, progress.total)
            epochs_left = job._epochs_left(run, status, 1 - steps_left / planned_steps)
            return replace(job, epochs_left=epochs_left, resumes_training=share > 0)
        return job

    def with_mean_answer(self, tokens: float) -> Self:
        """Return the job with a measured length of answers in place of the guess. A size that was given stays."""
        data = self.data
        if not (data.answer_tokens and data.mean_row and data.mean_prompt):
            return self
        rows = data.epoch_tokens / data.mean_row
        mean_row = data.mean_prompt + tokens
        resized = replace(data, answer_tokens=rows * tokens, epoch_tokens=rows * mean_row, mean_row=mean_row)
        return replace(self, data=resized)

    def _epochs_after_growth(self, run: Run) -> float:
        """Work out the epochs of all rows that a growth adds. The last epoch of a timed run counts as whole."""
        epochs = min(self.settings.epochs, MAX_EPOCHS)
        old_share = self.share_before_growth
        as_if_from_the_start = epochs - min(epochs, epochs_trained(run)) * old_share
        if self.settings.train_hours and epochs <= stored_epochs(run):
            return as_if_from_the_start
        return max(as_if_from_the_start, min_rows_after_growth(old_share, 1 - old_share, epochs))

    def _epochs_left(self, run: Run, status: StatusDocument, share: float) -> float | None:
        """Work out the epochs to go. The status counts steps of the stored epochs, which --train-hours cuts short."""
        stored = stored_epochs(run)
        is_timed = bool(self.settings.train_hours)
        if self.asked_epochs and self.asked_epochs > stored:
            whole_epochs = stored - 1 if is_timed else stored
            return min(self.asked_epochs, MAX_EPOCHS) - share * whole_epochs
        if not is_timed:
            return min(stored, self.settings.epochs) * (1 - share)
        if tokens_left := (status.tokens_per_second or 0) * (status.seconds_left or 0):
            return min(stored, _bounded(tokens_left) / self.epoch_tokens)
        return stored * (1 - share) if share else None

    @property
    def model(self) -> ModelFiles:
        return self.checked.model

    @property
    def target(self) -> TargetShape:
        return self.checked.target

    @property
    def answer_tokens(self) -> float:
        return self.data.answer_tokens

    @property
    def epoch_tokens(self) -> float:
        return self.data.epoch_tokens

    @property
    def basis(self) -> str:
        return self.data.basis

    @property
    def stages(self) -> list[Stage]:
        stages: list[Stage] = []
        if self.answer_tokens or self.settings.role == "generate":
            stages.append("generate")
        if self.settings.role == "train":
            stages.append("train")
        return stages

    def tokens(self, stage: Stage, rate: float = 0) -> float:
        """Return the tokens that the stage has left, on a host of this rate."""
        if stage == "generate":
            return max(1, self.answer_tokens * (1 - self.share_generated))
        if self.epochs_left is None:
            return max(1, rate * 3600 * (self.settings.train_hours or 0))
        return max(1, self.epoch_tokens * self.epochs_left)

    def seconds(self, stage: Stage, rate: float) -> float:
        return self.tokens(stage, rate) / rate if stage in self.stages else 0

    @property
    def starts(self) -> int:
        """How often the target is loaded. Counting the steps in --train-hours takes a start of its own."""
        counts_steps = "train" in self.stages and self.epochs_left is None
        return len(self.stages) + (1 if counts_steps else 0)

    @property
    def request_lengths(self) -> RequestLengths:
        typical = RequestLengths.typical(self.settings.max_new_tokens)
        return replace(typical, prompt=self.data.mean_prompt or typical.prompt)

    @property
    def workload(self) -> Workload:
        assert self.checked.drafter is not None
        settings = self.settings.replace(max_length=self.checked.max_length)
        longest = min(self.data.longest_row, settings.pack_tokens or self.data.longest_row)
        work = Workload.typical(self.target, self.checked.drafter, settings, self.epoch_tokens, longest)
        if not self.data.mean_row:
            return work
        mean_row = min(self.data.mean_row, work.longest_row)
        mean_answer = max(1, mean_row - (self.data.mean_prompt or 0))
        return replace(work, mean_row=mean_row, mean_anchors=settings.anchors_among(mean_answer))

    @property
    def weight_bytes(self) -> int:
        return self.target.weight_bytes()

    @property
    def disk(self) -> int:
        return self.settings.disk or disk_gigabytes(self.target, self.settings, max(TYPICAL_TOKENS, self.epoch_tokens))

    @property
    def volume(self) -> int:
        """The GB that unsent work needs. Any volume holds that of generation."""
        return volume_gigabytes(self.workload.drafter) if self.settings.role == "train" else 0

    def __str__(self) -> str:
        sizes = {stage: f"{self.tokens(stage):,.0f} tokens" for stage in self.stages}
        if "train" in sizes and self.epochs_left is None:
            sizes["train"] = f"for {self.settings.train_hours:g} h"
        return ", then ".join(f"{stage} {size}" for stage, size in sizes.items())


def _data_size(settings: Settings, job: CheckedJob, run: Run | None, mean_answer: int | None) -> DataSize:
    is_asked_for = settings.with_generation and not settings.data
    generates = settings.role == "generate" or bool(settings.prompts) or is_asked_for
    longest_row = TYPICAL_PROMPT + settings.max_new_tokens
    if settings.data:
        longest_row = job.max_length if _is_max_length_set(settings) else MIN_WINDOW
    if run and not has_unstored_growth(run) and (generated := generation_result(run)):
        return _size_of_answers(generated, "the run's answers", longest_row)
    if settings.tokens:
        return DataSize(settings.tokens if generates else 0, settings.tokens, "set by --tokens", longest_row)
    if settings.data:
        return _size_of_data(settings.data, longest_row)
    if settings.prompts:
        return _size_of_prompts(settings, job, run, mean_answer)
    prompts = settings.limit or DEFAULT_PROMPTS
    answer = mean_answer or typical_answer(settings)
    basis = f"{counted(prompts, 'prompt')} with answers of about {answer:,} tokens"
    if not settings.limit:
        basis += ": a default, for want of --prompts"
    return DataSize(prompts * answer if generates else 0, prompts * (TYPICAL_PROMPT + answer), basis, longest_row)


def _size_of_prompts(settings: Settings, job: CheckedJob, run: Run | None, mean_answer: int | None) -> DataSize:
    rows = check_prompts(settings, job, run, mean_answer)
    mean_row = rows.mean_prompt + rows.mean_answer
    longest_row = max(rows.prompt_tokens) + settings.max_new_tokens
    if not _is_max_length_set(settings):  # the pod lowers the default to what it has the memory for
        usual_prompt = sorted(rows.prompt_tokens)[int(ROWS_THAT_MUST_FIT * (len(rows.prompt_tokens) - 1))]
        longest_row = min(longest_row, max(MIN_WINDOW, usual_prompt + round(rows.mean_answer)))
    is_recorded = settings.answers == "recorded"
    answers = counted(rows.rows, "recorded answer" if is_recorded else "answer")
    basis = f"{answers} of about {rows.mean_answer:,.0f} tokens, to prompts of about {rows.mean_prompt:,.0f}"
    answer_tokens = 1 if is_recorded else rows.rows * rows.mean_answer  # the stage still runs, to build the rows
    return DataSize(
        answer_tokens, rows.rows * mean_row, basis, longest_row, mean_row, rows.mean_prompt, rows.source_rows
    )


def _size_of_data(url: str, longest_row: int) -> DataSize:
    from draftpod.data.readers.sources import Source
    from draftpod.data.tokenized import answered_run

    if not (source := answered_run(url)):
        tokens = sum(
            size / (UNCOMPRESSED_BYTES_PER_TOKEN if name.endswith((".arrow", ".jsonl")) else COMPRESSED_BYTES_PER_TOKEN)
            for name, size in Source(url).sizes.items()
        )
        return DataSize(0, _bounded(tokens), "guessed from the size of the files", longest_row)
    if not (generated := generation_result(source)):
        raise UserError(f"Generation in {source.url} is unfinished. Finish it first, or give the size with --tokens.")
    return _size_of_answers(generated, f"the answers in {source.url}", longest_row)


def _size_of_answers(generated: Generated, basis: str, longest_row: int) -> DataSize:
    """Size a finished generation. Its totals give the mean row, and rows are taken to reach twice that."""
    tokens = _bounded(generated.tokens)
    mean_row = max(1, tokens / max(1, generated.rows))
    return DataSize(0, tokens, basis, max(longest_row, round(2 * mean_row)), mean_row)


def _is_max_length_set(settings: Settings) -> bool:
    return "max_length" in settings.model_fields_set


def _bounded(tokens: float) -> float:
    """Keep a figure within reason, since a rented host may have written it."""
    return max(1, min(tokens, MAX_TOKENS))
