"""One writer for a run or a shard, on a store that need have no conditional writes.

A writer stores its claim and then lists the others. Of two that do so at once, at least one sees the other and backs
off. To take over is to delete the old claim, and a writer looks for its own before every write.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from draftpod.console import duration, say
from draftpod.errors import DraftpodError, HeldError
from draftpod.retry import retried, store_retries
from draftpod.run import claims, paths
from draftpod.run.claims import TIMESTAMP, Claim, Writer, read_writers
from draftpod.run.journal import unique_name
from draftpod.run.record import Run, Stage
from draftpod.run.shard import Shard
from draftpod.store.base import Store
from draftpod.store.folder import FolderStore

POLL_SECONDS = 2.0
BACK_OFF_SECONDS = 0.5
WAIT_MARGIN_SECONDS = 15.0  # a last heartbeat may still be under way, and S3 tells the time only in whole seconds


class Lease:
    """A store that refuses to write once its claim is gone."""

    def __init__(self, store: Store, name: str) -> None:
        self.unguarded = store
        self.url = store.url
        self.name = name
        self.keeps_claim = False
        """Whether the claim stays when the writer ends, so that its unsent work can be sent under it."""
        self._is_lost = False

    def confirm(self) -> None:
        """Read the claim, and raise if it is gone."""
        self._is_lost = self._is_lost or self.unguarded.read(paths.claim(self.name)) is None
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Raise if the last write or heartbeat found the claim gone. This makes no request."""
        if self._is_lost:
            raise HeldError(
                f"Another writer took over {self.url} while this one was paused or cut off, so this one ends here. "
                "`draftpod status` shows who has it."
            )

    # Each retry looks for the claim again, since an outage is long enough for a takeover.
    @retried
    def write(self, key: str, content: bytes) -> None:
        self.confirm()
        self.unguarded.write(key, content)

    @retried
    def upload(self, path: Path, key: str, before_commit: Callable[[], None] = lambda: None) -> None:
        """Upload a file, and look for the claim again just before the object appears."""

        def confirm_before_commit() -> None:
            before_commit()
            self.confirm()

        self.confirm()
        self.unguarded.upload(path, key, confirm_before_commit)

    @retried
    def delete(self, key: str) -> None:
        self.confirm()
        self.unguarded.delete(key)

    def read(self, key: str) -> bytes | None:
        return self.unguarded.read(key)

    def download(self, key: str, path: Path) -> bool:
        return self.unguarded.download(key, path)

    def keys(self, folder: str) -> list[str]:
        return self.unguarded.keys(folder)

    def now(self) -> datetime:
        return self.unguarded.now()

    def check_writable(self) -> None:
        self.unguarded.check_writable()

    def abort_unfinished_uploads(self, folder: str) -> None:
        self.confirm()
        self.unguarded.abort_unfinished_uploads(folder)


def abort_lost_uploads(store: Store) -> None:
    """Remove the pieces of uploads that a lost writer left. They bill, and no listing shows them."""
    for folder in paths.CHECKPOINTS, paths.DRAFTER:
        store.abort_unfinished_uploads(folder)


def wait_for_lease(store: Store, shard: Shard, wait: bool, identity: str | None = None) -> None:
    """Raise if a rival holds the shard. With `wait`, first give its heartbeat time to go stale.

    This writes nothing, so it can come before the checks that take long.
    """
    wait_seconds = claims.STALE_SECONDS + WAIT_MARGIN_SECONDS if wait else 0
    deadline = time.monotonic() + wait_seconds
    has_said = False
    while conflicts := _conflicting_writers(read_writers(store), shard, identity):
        if time.monotonic() >= deadline:
            why = "" if conflicts[0].shard.overlaps(shard) else ", with another model, input or settings"
            message = f"{store.url} is being written by {conflicts[0]}{why}. End that one first."
            if not wait:
                message += (
                    f" If it is gone already, start again once its heartbeat is {claims.STALE_SECONDS:.0f} s old, "
                    "or pass --wait."
                )
            raise HeldError(message)
        if not has_said:
            say("writer", f"waiting up to {duration(wait_seconds)}", f"for {conflicts[0]}")
            has_said = True
        time.sleep(POLL_SECONDS)


@contextmanager
def writing(run: Run, stage: Stage, shard: Shard, wait: bool = False) -> Iterator[Lease]:
    """Hold the run or the shard, and keep the claim's heartbeat. Within the block, `run.store` is the lease."""
    store = run.store
    ended = threading.Event()
    new_folder = store.root if isinstance(store, FolderStore) and not store.root.exists() else None
    name = _claim(store, stage, shard, run.identity(stage), wait)
    run.store = lease = Lease(store, name)

    def keep_beating() -> None:
        while not ended.wait(claims.BEAT_SECONDS):
            with suppress(DraftpodError):  # the work meets the same error, and knows what to do about it
                lease.write(paths.claim_heartbeat(name), TIMESTAMP.dump_json(store.now()))

    heartbeat = threading.Thread(target=keep_beating, daemon=True)
    try:
        heartbeat.start()
        run.catch_up()
        if shard.is_whole:
            abort_lost_uploads(lease)
        yield lease
    finally:
        ended.set()
        heartbeat.join()
        run.store = store
        claims.released.add(name)
        if not lease.keeps_claim:
            with suppress(DraftpodError), store_retries(0):  # a claim that stays goes stale
                _remove(store, name)
        if new_folder and not run.exists:
            with suppress(OSError):  # a refused start leaves nothing behind
                for path in [*new_folder.iterdir(), new_folder]:
                    path.rmdir()


def _claim(store: Store, stage: Stage, shard: Shard, identity: str, wait: bool) -> str:
    """Store a claim that no rival contests, and return its name."""
    while True:
        wait_for_lease(store, shard, wait, identity)
        name = unique_name()
        claim = Claim.ours(stage, shard, identity)
        if _try_claim(store, name, claim.model_copy(update={"first_beat": store.now()})):
            return name
        time.sleep(random.uniform(0, BACK_OFF_SECONDS))


def _try_claim(store: Store, name: str, claim: Claim) -> bool:
    shard = Shard.named(claim.shard)
    store.write(paths.claim(name), claim.model_dump_json(indent=2).encode())
    others = [writer for writer in read_writers(store) if writer.name != name]
    if _conflicting_writers(others, shard, claim.identity):
        _remove(store, name)
        return False
    for writer in others:
        if writer.shard.overlaps(shard):
            _remove(store, writer.name)
            say("writer", "taking over", f"from {writer}")
    return True


def _conflicting_writers(others: list[Writer], shard: Shard, identity: str | None) -> list[Writer]:
    """Return the live writers that share prompts with the shard, or have other settings.

    Shards that start a new run together have no run.json yet to hold them to the same settings.
    """
    return [
        writer
        for writer in others
        if writer.is_live and (writer.shard.overlaps(shard) or identity not in (None, writer.claim.identity))
    ]


def _remove(store: Store, name: str) -> None:
    store.delete(paths.claim(name))
    store.delete(paths.claim_heartbeat(name))
