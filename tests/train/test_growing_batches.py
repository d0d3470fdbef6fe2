"""The default batch size rises as a run grows, and raised epochs still count each row once."""

import pytest

from draftpod.settings import run as run_settings
from draftpod.train.worker import loop
from tests.support.files import write_prompts

pytestmark = pytest.mark.usefixtures("workers_in_process")
SMALL = {"max_new_tokens": 4, "block_size": 2, "draft_layers": 1, "holdout": 0}


def test_a_grown_run_takes_the_batch_size_of_its_new_rows(draftpod, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(run_settings, "BATCH_SIZE_BY_ROWS", {0: 2, 16: 4})
    sizes = []
    step = loop.TrainLoop._step

    def note_size(self, batch, *rest):
        sizes.append(sum(len(pack.rows) for pack in batch.packs))
        return step(self, batch, *rest)

    monkeypatch.setattr(loop.TrainLoop, "_step", note_size)
    run = tmp_path / "run"
    draftpod("run", run, model=toy(), prompts=write_prompts(tmp_path, 24), limit=8, **SMALL)
    assert sizes == [2] * 8
    draftpod("run", run, limit=24)
    assert sizes == [2] * 8 + [4] * 9  # 34 more rows: twice the 16 new, and a quarter of the 8 old
    draftpod("run", run, epochs=3)
    assert sum(sizes) == 3 * 24
