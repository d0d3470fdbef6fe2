"""One writer for a run or a shard."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftpod.errors import HeldError, UserError
from draftpod.run import claims, lease
from draftpod.run.lease import writing
from draftpod.run.record import Run
from draftpod.run.shard import WHOLE, Shard, cover_everything
from tests.support.files import snapshot
from tests.support.writers import before_each, foreign_claim, outage, plant


def hold(folder, shard="1/1", wait=False):
    return writing(Run(str(folder)), "generate", Shard.named(shard), wait)


def takes(folder, shard="1/1", wait=False):
    try:
        with hold(folder, shard, wait):
            return True
    except HeldError:
        return False


def test_a_second_writer_is_told_who_holds_the_run_and_writes_nothing(tmp_path):
    with hold(tmp_path):
        before = snapshot(tmp_path)
        with (
            pytest.raises(HeldError, match=rf"{socket.gethostname()} \(process {os.getpid()}, generate"),
            hold(tmp_path),
        ):
            pass
        assert snapshot(tmp_path) == before
    assert takes(tmp_path) and not snapshot(tmp_path)


@pytest.mark.parametrize(("age", "is_free"), [(0, False), (100, False), (125, True), (-86_400, True)])
def test_a_holder_elsewhere_is_replaced_once_its_heartbeat_is_stale(tmp_path, age, is_free):
    plant(tmp_path, foreign_claim(age))
    assert takes(tmp_path) == is_free


def test_the_heartbeat_keeps_an_old_claim_live(tmp_path, monkeypatch):
    beats, old = threading.Semaphore(0), foreign_claim(age=999)
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.001)
    monkeypatch.setattr(lease.Claim, "ours", lambda *_: old)
    before_each(monkeypatch, "write", lambda key: key.endswith(".beat") and beats.release())
    with hold(tmp_path):
        assert beats.acquire(timeout=60) and beats.acquire(timeout=60)
        assert not takes(tmp_path)


@pytest.mark.parametrize(
    ("place", "is_free"),
    [({}, True), ({"pid_space": "another container"}, False), ({"pid_space": "before a restart", "pod": "k3"}, True)],
)
def test_a_dead_holder_on_this_host_is_replaced_at_once(tmp_path, monkeypatch, place, is_free):
    monkeypatch.setenv("RUNPOD_POD_ID", "k3")
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # a zombie, as under a parent that is busy
        plant(tmp_path, foreign_claim(host=socket.gethostname(), pid=process.pid, **{"pod": ""} | place))
        assert takes(tmp_path) == is_free


def test_a_pid_that_was_used_again_holds_nothing(tmp_path):
    plant(tmp_path, foreign_claim(host=socket.gethostname(), process_began=1.0))
    assert takes(tmp_path)


@pytest.mark.parametrize("goes_stale", [True, False])
def test_waiting_lasts_one_staleness_period(tmp_path, monkeypatch, goes_stale):
    waited = []

    def sleep(seconds):
        waited.append(seconds)
        plant(tmp_path, foreign_claim(age=sum(waited) * goes_stale))

    monkeypatch.setattr(lease.time, "sleep", sleep)
    monkeypatch.setattr(lease.time, "monotonic", lambda: sum(waited))
    plant(tmp_path, foreign_claim())
    assert takes(tmp_path, wait=True) == goes_stale
    assert 100 < sum(waited) < 140


@pytest.mark.parametrize("wait", [True, False])
def test_only_a_start_that_has_not_waited_is_told_to_wait(tmp_path, monkeypatch, wait):
    monkeypatch.setattr(lease, "WAIT_MARGIN_SECONDS", -claims.STALE_SECONDS)
    plant(tmp_path, foreign_claim())
    with pytest.raises(HeldError, match="End that one first") as refusal, hold(tmp_path, wait=wait):
        pass
    assert ("--wait" in str(refusal.value)) != wait


def test_of_writers_that_all_find_the_run_free_exactly_one_gets_it(tmp_path, monkeypatch):
    all_looked, decided, has_claimed = threading.Barrier(4), threading.Barrier(4), threading.local()

    def claim_together(key):
        if not vars(has_claimed):
            has_claimed.key = key
            all_looked.wait(60)

    def contend(_):
        try:
            with hold(tmp_path):
                return decided.wait(60) >= 0
        except HeldError:
            return decided.wait(60) < 0

    monkeypatch.setattr(lease, "BACK_OFF_SECONDS", 0.05)
    before_each(monkeypatch, "write", claim_together)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1


def test_a_writer_that_wakes_after_a_takeover_can_change_nothing_even_once_its_successor_has_gone(
    tmp_path, monkeypatch
):
    with hold(tmp_path) as paused:
        paused.write("data/a", b"")
        monkeypatch.setattr(claims, "STALE_SECONDS", 0)
        assert takes(tmp_path)
        before = snapshot(tmp_path)
        for change in (paused.write, "b", b""), (paused.upload, tmp_path / "data/a", "b"), (paused.delete, "data/a"):
            with pytest.raises(HeldError, match="took over"):
                change[0](*change[1:])
    assert snapshot(tmp_path) == before


def test_a_claim_that_an_outage_left_behind_does_not_shut_out_its_own_process(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, hold(tmp_path):
        outage(patch, lambda _: True)
        patch.setattr(lease.FolderStore, "delete", lease.FolderStore.read)
    assert snapshot(tmp_path) and takes(tmp_path)


def test_shards_shut_each_other_out_only_where_they_share_prompts(tmp_path):
    with hold(tmp_path, "2/4"):
        assert [shard for shard in ("1/1", "1/2", "2/2", "1/3", "2/4", "4/4") if takes(tmp_path, shard)] == [
            "1/2",
            "4/4",
        ]


def test_a_shard_with_other_settings_is_refused_before_and_after_the_first_has_saved_the_run(tmp_path):
    first, second = Run(str(tmp_path)), Run(str(tmp_path))
    first.pin("generate", template="a")
    second.pin("generate", template="b")
    with writing(first, "generate", Shard(1, 2)):
        with (
            pytest.raises(HeldError, match="another model, input or settings"),
            writing(second, "generate", Shard(2, 2)),
        ):
            pass
        first.save()
    with pytest.raises(UserError, match="template a where this one has b"), writing(second, "generate", WHOLE):
        pass


@pytest.mark.parametrize(
    ("shards", "covered"), [("", False), ("1/2", False), ("1/2 2/2", True), ("1/2 2/4 4/4", True), ("1/2 2/3", False)]
)
def test_shards_of_different_counts_can_cover_the_run(shards, covered):
    assert cover_everything([Shard.named(name) for name in shards.split()]) == covered
