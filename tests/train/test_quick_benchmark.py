"""`benchmarks.quick`, which the published acceptance lengths come from, learns what `draftpod train` does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cli import words
from tests.support.files import write_prompts

ROOT = Path(__file__).parents[2]
LAST_WEIGHTS = "checkpoints/step-00000005/model.safetensors"


@pytest.mark.usefixtures("workers_in_process")
@pytest.mark.parametrize("recipe", ["draftpod", "draftpod-2"])
def test_padded_steps_on_stored_states_give_the_same_drafter(draftpod, toy, tmp_path, recipe):
    answers = tmp_path / "answers"
    prompts = write_prompts(tmp_path, 12)
    draftpod("generate", answers, model=toy(), prompts=prompts, max_new_tokens=12, temperature=1, quality_gate="report")
    settings = {"data": answers, "recipe": recipe, "epochs": 1, "batch_size": 2, "draft_layers": 1, "holdout": 2}
    settings |= {"pack_tokens": 512, "chunk_anchors": 32, "quality_gate": "report", "json": True}

    expected = draftpod("train", tmp_path / "plain", **settings).json
    command = [sys.executable, "-m", "benchmarks.quick", str(tmp_path / "states")]
    printed = subprocess.check_output([*command, *words("train", tmp_path / "quick", **settings)], cwd=ROOT)

    assert json.loads(printed)["steps"] == expected["steps"] == 5
    quick, plain = (load_file(tmp_path / name / LAST_WEIGHTS) for name in ("quick", "plain"))
    torch.testing.assert_close(quick, plain, rtol=0, atol=1e-4)
