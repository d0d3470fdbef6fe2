"""Whole runs on the targets that people serve."""

import json
import shutil
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from draftpod.train.supervisor import attempts
from draftpod.train.worker.main import Worker
from tests.support.files import write_jsonl, write_prompts
from tests.support.targets import LAYOUTS, PLAIN_FAMILIES, TUNED_FAMILIES, UNSERVED_FAMILIES, save_family

RECIPE = {"epochs": 1, "batch_size": 2, "block_size": 4, "draft_layers": 2, "holdout": 2, "quality_gate": "report"}
ANSWERS = {"max_new_tokens": 12, "quality_gate": "report"}
CASES = [
    *((family, None) for family in TUNED_FAMILIES + PLAIN_FAMILIES),
    *(("qwen3_moe", layout) for layout in LAYOUTS),
    ("gpt_oss", "mxfp4"),
    ("hybrid", "fp8"),
    ("hybrid", "nvfp4-modelopt"),
]
pytestmark = pytest.mark.usefixtures("workers_in_process")


@pytest.mark.targets
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_run_goes_from_prompts_to_a_drafter(draftpod, tiny, tmp_path, family, layout):
    model = tiny(family, layout)[0] if layout else tiny(family)
    settings = RECIPE | ANSWERS | ({"allow_unservable": True} if family in UNSERVED_FAMILIES else {})
    outcome = draftpod("run", tmp_path / "run", model=model, prompts=write_prompts(tmp_path, 8), **settings)
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "run/done/train.json").read_text())["acceptance_length"] >= 1
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/drafter/model.safetensors").values())


def test_a_quantized_checkpoints_answers_train_for_its_twin_and_for_no_other_model(draftpod, tiny, tmp_path):
    answers = tmp_path / "answers"
    prompts = write_prompts(tmp_path, 8)
    assert draftpod("generate", answers, model=tiny("llama", "fp8")[0], prompts=prompts, **ANSWERS).code == 0

    outcome = draftpod("train", tmp_path / "twin", data=answers, model=tiny("llama"), **RECIPE)
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "twin/run.json").read_text())["model"]["name"] == str(tiny("llama"))
    assert "--quantization" not in (tmp_path / "twin/drafter/README.md").read_text()
    assert draftpod("eval", tmp_path / "twin").code == 0

    retokenized = shutil.copytree(tiny("llama"), tmp_path / "retokenized")
    tokenizer = retokenized / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "<|pad|>"))
    wider = save_family(tmp_path / "wider", "llama", intermediate_size=256)
    for model, cause in (retokenized, "another tokenizer"), (wider, "differs in its intermediate_size"):
        outcome = draftpod("train", tmp_path / "other", data=answers, model=model, **RECIPE)
        assert (outcome.code, cause in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(("precision", "expected"), [(None, False), ("fp8", True), ("fp8-all", True)])
def test_training_knows_that_the_answers_server_rounded_the_target(draftpod, tiny, tmp_path, precision, expected):
    folder = tmp_path / "run"
    assert draftpod("generate", folder, model=tiny("llama"), prompts=write_prompts(tmp_path, 8), **ANSWERS).code == 0
    record = json.loads((folder / "run.json").read_text())
    record["generate"]["settings"]["generate_precision"] = precision  # a CPU would have refused to generate so
    (folder / "run.json").write_text(json.dumps(record))
    with patch.object(attempts, "plan_training", wraps=attempts.plan_training) as plan_training:
        assert draftpod("train", folder, **RECIPE).code == 0
        assert draftpod("eval", folder).code == 0
    assert {call.args[1].served_in_fp8 for call in plan_training.call_args_list} == {expected}


@pytest.mark.parametrize("began_in_0_1_0", [False, True])
def test_a_mixture_of_experts_resumes_with_the_labels_that_it_began_with(
    draftpod, tiny, tmp_path, monkeypatch, began_in_0_1_0
):
    run = tmp_path / "run"
    data = write_jsonl(
        tmp_path / "data.jsonl", [{"input_ids": [*range(5, 20 + n)], "prompt_length": 3} for n in range(6)]
    )
    assert draftpod("train", run, model=tiny("qwen3_moe"), data=data, **RECIPE | {"holdout": 0}).code == 0
    if began_in_0_1_0:
        record = json.loads((run / "run.json").read_text())
        del record["train"]["identity"]["soft_labels"]
        (run / "run.json").write_text(json.dumps(record))
    jobs = []
    monkeypatch.setattr("tests.support.training.Worker", lambda job: jobs.append(job) or Worker(job))
    assert draftpod("train", run, epochs=2).code == 0
    assert {job.soft_labels for job in jobs} == {not began_in_0_1_0}
