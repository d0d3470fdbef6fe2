"""Generation through a real SGLang server on the CPU."""

import io
import json
import signal

import psutil
import pyarrow.parquet as pq
import pytest

from draftpod.machine.child import Child, python_module
from tests.services.process import TIMEOUT_SECONDS, Watched, run_draftpod
from tests.support.files import stored_rows, write_jsonl, write_prompts
from tests.support.minio import free_port, wait_until_ready

pytestmark = pytest.mark.sglang

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2
CONTEXT = 256
QUESTIONS = [
    {"id": "short", "prompt": "What is the capital of France?"},
    {"id": "long", "prompt": "Write a long story about a lighthouse."},
    {"id": "turns", "messages": [{"role": "user", "content": text} for text in ("Say hello.", "Now say goodbye.")]},
]


def test_generate_fills_a_run_in_s3_and_train_finishes_from_it(bucket, tmp_path):
    bucket.upload_file(write_prompts(tmp_path, 12), "prompts.jsonl")
    run = f"s3://{bucket.name}/run"
    settings = {"model": MODEL, "prompts": f"s3://{bucket.name}/prompts.jsonl", "max_new_tokens": 24}
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.01}
    with Watched(tmp_path / "log", "generate", run, engine="sglang", **settings, **sampling) as generation:
        assert generation.watch() == 0, generation.output
        assert generation.started_sglang
        assert generation.survivors() == []

    def read(key):
        return bucket.Object(key).get()["Body"].read()

    parts = [pq.read_table(io.BytesIO(read(part.key))) for part in bucket.objects.filter(Prefix="run/data/")]
    assert sorted(row["id"] for part in parts for row in part.to_pylist()) == sorted(f"q{n}" for n in range(12))

    recipe = {"epochs": 2, "batch_size": 5, "holdout": 2, "draft_layers": 1, "block_size": 4, "anchors": 8}
    trained = run_draftpod("train", run, **recipe, json=True).json
    assert (trained["steps"], trained["skipped_steps"]) == (4, 0)
    exported = {entry.key.rpartition("/")[2] for entry in bucket.objects.filter(Prefix="run/drafter/")}
    assert exported == {"README.md", "config.json", "model.safetensors"}
    assert json.loads(read("run/status.json"))["state"] == "done"
    evaluated = run_draftpod("eval", run, json=True).json
    assert evaluated["acceptance_length"] == pytest.approx(trained["acceptance_length"], rel=0.05)


def test_a_server_listens_on_loopback_alone_and_ends_with_a_draftpod_that_is_killed_outright(tmp_path):
    run, settings = tmp_path / "run", {"model": MODEL, "prompts": write_prompts(tmp_path, 500), "scratch": tmp_path}
    with Watched(tmp_path / "log", "generate", run, engine="sglang", streams=4, **settings) as generation:
        assert generation.watch(until=(run / "status.json").exists) is None, generation.output
        assert generation.started_sglang
        sockets = [socket for process in generation.survivors() for socket in process.net_connections("tcp")]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        generation.process.send_signal(signal.SIGKILL)
        assert generation.survivors(after_seconds=15) == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started as a user would, with none of draftpod's choices but fp32."""
    port = free_port()
    arguments = f"--model-path {MODEL} --port {port} --context-length {CONTEXT} --max-total-tokens 4096"
    arguments += " --host 127.0.0.1 --device cpu --attention-backend torch_native --dtype float32"
    command = python_module("sglang.launch_server", *arguments.split())
    variables = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with Child(command, tmp_path_factory.mktemp("server") / "log", variables) as child:
        wait_until_ready(child, port, "/ready", TIMEOUT_SECONDS)
        yield f"http://127.0.0.1:{port}"


def greedy_rows(run, questions, **settings):
    prompts = write_jsonl(run.with_suffix(".jsonl"), questions)
    outcome = run_draftpod("generate", run, model=MODEL, prompts=prompts, temperature=0, **settings)
    assert outcome.code == 0, outcome.err
    return stored_rows(run)


@pytest.mark.parametrize(
    "penalties", [{}, {"presence_penalty": 1.5, "repetition_penalty": 1.2}], ids=["plain", "damped"]
)
def test_both_engines_give_the_same_ids(server, tmp_path, penalties):
    rows = greedy_rows(tmp_path / "served", QUESTIONS, max_new_tokens=40, server_url=server, **penalties)
    assert rows == greedy_rows(tmp_path / "local", QUESTIONS, max_new_tokens=40, engine="transformers", **penalties)
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        answer = row["input_ids"][row["prompt_length"] :]
        if row["finish_reason"] == "stop":
            assert answer.index(END_OF_TURN) == len(answer) - 1
        else:
            assert len(answer) == 40 and END_OF_TURN not in answer


def test_an_answer_that_ends_right_at_the_limit_is_not_cut(server, tmp_path):
    (row,) = greedy_rows(tmp_path / "free", QUESTIONS[:1], max_new_tokens=40, server_url=server)
    assert row["finish_reason"] == "stop"
    limit = len(row["input_ids"]) - row["prompt_length"]
    assert greedy_rows(tmp_path / "tight", QUESTIONS[:1], max_new_tokens=limit, server_url=server) == [row]


def test_requests_keep_within_the_servers_context(server, tmp_path):
    story = {"id": "near", "prompt": "Once more. " * 65 + "Write a long story about a lighthouse."}
    beyond = {"id": "beyond", "prompt": "Once more. " * CONTEXT}
    (row,) = greedy_rows(tmp_path / "run", [story, beyond], server_url=server)
    assert (row["id"], row["finish_reason"]) == ("near", "length")
    assert CONTEXT - 8 <= len(row["input_ids"]) <= CONTEXT
    assert json.loads((tmp_path / "run/rejects/rows.jsonl").read_text())["reason"] == "longer than the context"


def test_a_server_with_another_kind_of_model_is_refused(server, toy, tmp_path):
    run = tmp_path / "run"
    outcome = run_draftpod("generate", run, model=toy("qwen3"), prompts=write_prompts(tmp_path, 2), server_url=server)
    assert outcome.code == 2 and "runs a llama model" in outcome.err
    assert not run.exists()
