"""What a run trains on: its target, the drafter's shape, and its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from pydantic import NonNegativeInt

from draftpod.console import counted, say
from draftpod.data.parts import counted_parts, read_parts
from draftpod.data.quality.gate import QualityStats, enforce
from draftpod.data.readers.sources import FETCHED_AHEAD, Source
from draftpod.data.rejects import RejectCounter
from draftpod.data.tokenized import TokenRow, answered_run, rows_of_part, rows_of_source
from draftpod.errors import UserError
from draftpod.feasibility import CheckedJob, check_feasibility
from draftpod.model.chat import Sampling, unused_token
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import ModelFiles
from draftpod.model.pretrained_drafter import PretrainedDrafter
from draftpod.model.target.shape import TargetShape
from draftpod.plan.checkpoints import CHECKPOINT_BYTES_PER_PARAMETER, EXPORT_BYTES_PER_PARAMETER
from draftpod.run import paths
from draftpod.run.completion import Generated, generation_result
from draftpod.run.record import Run
from draftpod.run.stored import Stored, read_or_none
from draftpod.settings import GenerationSettings, QualitySettings, Settings
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.protocol.job import MAX_WAITING_EXPORTS

UNCOMPRESSED_SUFFIXES = (".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


class Parts(Stored):
    """The parts that training has taken. More may be generated later, and change its steps only if the run grows."""

    keys: list[str]
    growths: tuple[NonNegativeInt, ...] = ()
    """How many of the keys it had each time that it grew."""
    generation_growths: NonNegativeInt = 0
    """How often the prompts had grown when it took them."""

    def with_added(self, present: "Parts") -> "Parts":
        known = set(self.keys)
        added = [key for key in present.keys if key not in known]
        growths = (*self.growths, len(self.keys)) if added else self.growths
        return Parts(keys=self.keys + added, growths=growths, generation_growths=present.generation_growths)


@dataclass(frozen=True)
class Models:
    """A run's target and drafter."""

    files: ModelFiles
    target: TargetShape
    drafter: DrafterShape
    init: PretrainedDrafter | None = None
    """Only until training has begun."""
    served_in_fp8: bool = False
    """Whether the server rounds an unquantized target to fp8, as the one that wrote the answers did."""

    @property
    def saving_bytes(self) -> int:
        """The disk space for a checkpoint that is still uploading and the last one, and likewise the exports."""
        checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * self.drafter.parameters
        return 2 * checkpoint_bytes + (MAX_WAITING_EXPORTS + 1) * self.export_bytes

    @property
    def export_bytes(self) -> int:
        return EXPORT_BYTES_PER_PARAMETER * self.drafter.parameters


def resolve_models(run: Run, job: CheckedJob) -> Models:
    """Completes a checked job's drafter: a new one gets its mask token."""
    assert job.drafter is not None
    drafter = job.drafter
    if not job.init and "drafter" not in run.record.train.identity:
        drafter = drafter.model_copy(update={"mask_token": unused_token(job.model, job.target.vocab_size)})
    return Models(job.model, job.target, drafter, job.init)


class Inputs:
    """The models and the source of rows that a run trains or evaluates on. Creating it reads no rows."""

    def __init__(self, run: Run, settings: Settings, may_grow: bool = False) -> None:
        self.settings = settings
        self._has_begun = run.has_begun("train")
        self.source: Run | Source = _data_run(run, settings) or Source(settings.data or "")
        self.reject_counter = RejectCounter()
        if isinstance(self.source, Source):
            self.parts = Parts(keys=[])
            self.rows_bytes = _estimate_corpus_bytes(self.source)
        else:
            generated = generation_result(self.source)
            pinned_parts = run.read(paths.TRAINING_PARTS, Parts) if self._has_begun else None
            self.parts = pinned_parts or self._present_parts(self.source, generated)
            if may_grow and self.source is run and self.parts.generation_growths < len(run.record.generate.earlier):
                self.parts = self.parts.with_added(self._present_parts(run, generated))
            self.rows_bytes = 4 * generated.tokens if generated else 0
        self.job = check_feasibility(settings, run, trains=True)
        generated_in_fp8 = self.generation_settings().generate_precision in ("fp8", "fp8-all")
        served_in_fp8 = generated_in_fp8 and not self.job.target.quantized
        self.models = replace(resolve_models(run, self.job), served_in_fp8=served_in_fp8)

    @property
    def scratch_bytes(self) -> int:
        return self.rows_bytes + self.models.saving_bytes

    @property
    def has_penalties(self) -> bool:
        """Whether a penalty steered the answers away from the target's own distribution."""
        return isinstance(self.source, Run) and self.sampling().has_penalties

    def generation_settings(self) -> GenerationSettings:
        """Returns the settings that the answers were generated with. Rows that come tokenized have the defaults."""
        if isinstance(self.source, Source):
            return GenerationSettings()
        settings = self.source.with_saved_settings("generate", Settings())
        author = self.source.record.model
        if author and author.revision != self.job.model.revision:  # its twin is served in a precision of its own
            settings = settings.replace(generate_precision=None)
        return settings.subset(GenerationSettings)

    def sampling(self) -> Sampling:
        return Sampling.of(self.models.files, self.generation_settings())

    def load_corpus(self, scratch: Path) -> Corpus:
        """Reads the rows into a corpus below `scratch`, through the quality gate."""
        settings = self.settings
        vocab_size = self.models.target.vocab_size
        folder = scratch / "corpus"
        if isinstance(self.source, Source):
            rows = self._gated_rows(rows_of_source(self.source, vocab_size, scratch, self.reject_counter))
            corpus, dropped = Corpus.build_masked(folder, rows, settings.max_length, settings.holdout)
        else:
            parts = self._gated_parts(read_parts(self.source.store, self.parts.keys))
            corpus, dropped = Corpus.build(
                folder, parts, vocab_size, settings.max_length, settings.holdout, self.parts.growths
            )
        notes = [f"{len(corpus.held_out):,} more held out"]
        if dropped.cut:
            notes.append(f"{dropped.cut:,} cut to {settings.max_length:,} tokens")
        if dropped.without_answer:
            notes.append(f"{dropped.without_answer:,} left out for having under two tokens of answer")
        say("data", f"{counted(len(corpus.training), 'row')}, {corpus.training_tokens:,} tokens", "; ".join(notes))
        return corpus

    def _gated_rows(self, rows: Iterable[TokenRow]) -> Iterator[TokenRow]:
        stats = QualityStats(self.settings.max_length)
        yield from stats.watching(rows)
        self._enforce_gate(stats)

    def _gated_parts(self, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
        stats = QualityStats(self.settings.max_length)
        for part in parts:
            yield part  # first to the corpus, which refuses a damaged one
            for row in rows_of_part(part, ""):
                stats.see(row)
        self._enforce_gate(stats)

    def _enforce_gate(self, stats: QualityStats) -> None:
        quality = stats.quality()
        # A run that has begun was let through, and its restart must need no flag.
        settings = QualitySettings(quality_gate="report") if self._has_begun else self.settings
        complaint = self.reject_counter.complaint(self.source.url) or quality.complaint(self.source.url)
        enforce(complaint, settings)
        self.reject_counter.announce()
        if not complaint:
            cut = [f"{counted(quality.cut, 'answer')} ended at the length limit"] if quality.cut else []
            say("gate", "passed", "; ".join(quality.findings() + cut))

    def _present_parts(self, source: Run, generated: Generated | None) -> Parts:
        if not generated and not self.settings.partial:
            raise UserError(
                f"Generation in {source.url} is unfinished. Finish it with `draftpod generate`, "
                "or take the rows that are there with --partial."
            )
        if not (keys := counted_parts(source)):
            raise UserError(f"{source.url} holds no answers yet. Run `draftpod generate` first.")
        trained = read_or_none(source.store, paths.TRAINING_PARTS, Parts)
        growths = len(source.record.generate.earlier)
        if trained and sorted(trained.keys) == sorted(keys):  # so that both runs hold the same rows out
            return trained.model_copy(update={"generation_growths": growths})
        return Parts(keys=keys, generation_growths=growths)


def _data_run(run: Run, settings: Settings) -> Run | None:
    """Returns the run that holds the answers, or None when --data names tokenized files."""
    if not (source := answered_run(settings.data) if settings.data else run):
        return None
    if not source.exists or source.record.model is None:
        raise UserError(f"There is no run at {source.url}. Fill it with `draftpod generate`, or name data with --data.")
    return source


def _estimate_corpus_bytes(source: Source) -> int:
    """Estimates the disk space for tokenized rows, and for the files that are being fetched.

    A token takes five bytes here: no more than in plain Arrow or text, and up to thrice its compressed size.
    """
    rows = sum(size * (1 if name.endswith(UNCOMPRESSED_SUFFIXES) else 3) for name, size in source.sizes.items())
    fetched = sum(sorted(source.sizes.values())[-FETCHED_AHEAD:]) if source.is_remote else 0
    return rows + fetched
