"""Reopens a run whose prompts have grown, so that the next start answers the new ones and trains on."""

import time

from pydantic import NonNegativeInt

from draftpod.errors import HeldError
from draftpod.run import paths
from draftpod.run.finish import reopen_training
from draftpod.run.lease import writing
from draftpod.run.record import Record, Run, input_rows
from draftpod.run.shard import WHOLE, finished_shards
from draftpod.run.stored import Stored, read_or_none

MAX_TRIES = 3
RETRY_SECONDS = 2.0
REPLAYED_SHARE = 0.25  # of the old rows or of the new, whichever are fewer


class _TakenParts(Stored):
    generation_growths: NonNegativeInt = 0


def has_unstored_growth(run: Run) -> bool:
    """Whether this start has read more prompts than the stored run knows of."""
    growths = len(run.record.generate.earlier)
    return growths > 0 and stored_growths(run) < growths


def stored_growths(run: Run) -> int:
    return len((run.read(paths.RUN, Record) or Record()).generate.earlier)


def growths_trained_on(run: Run) -> int:
    """Return how often the prompts had grown when training last took rows."""
    return (read_or_none(run.store, paths.TRAINING_PARTS, _TakenParts) or _TakenParts()).generation_growths


def share_before_growth(run: Run) -> float:
    """Return the share of its prompts that the run had before a growth that training has yet to take, or else 0."""
    record = run.record.generate
    if not record.earlier or not run.has_begun("train") or growths_trained_on(run) >= len(record.earlier):
        return 0
    before = input_rows(record.earlier[growths_trained_on(run)].get("input"))
    return min(1, before / max(1, input_rows(record.identity.get("input"))))


def store_growth(run: Run) -> None:
    """Withdraw the markers of both stages, and then store the larger input.

    After a kill in between, the run is an unfinished one of its old size. Of shards that start together, one does this.
    """
    for tries_left in reversed(range(MAX_TRIES)):
        if not has_unstored_growth(run):
            return
        try:
            with writing(run, "generate", WHOLE):
                if has_unstored_growth(run):
                    _reopen(run)
                    run.save()
        except HeldError:
            if not tries_left:
                raise
            time.sleep(RETRY_SECONDS)


def _reopen(run: Run) -> None:
    reopen_training(run)
    for shard in finished_shards(run.store):
        run.store.delete(shard.marker)
    run.store.delete(paths.GENERATED)
    run.store.delete(paths.FINAL_PARTS)


def min_rows_after_growth(old_rows: float, new_rows: float, epochs: int) -> float:
    """Return how many rows a grown run's further steps take at least, from the old and the new together.

    With only as many as the new rows' epochs, it ends worse than a run that had all rows at first.
    """
    return epochs * new_rows + REPLAYED_SHARE * min(old_rows, new_rows)
