"""The role images at work, started as a provider starts them."""

import json
import os
import re
import secrets

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.images.conftest import ANSWERS, RECIPE, shell, wait_for

pytestmark = pytest.mark.images
PROMPTS = 256
KILLED = 137


def stored_ids(parts):
    return [id for part in parts.values() for id in pq.read_table(pa.BufferReader(part))["id"].to_pylist()]


def status(pods, run):
    return json.loads(pods.objects(f"{run}/status.json").get(f"{run}/status.json", "{}"))


def stop(container):
    container.stop(timeout=30)
    assert container.wait()["StatusCode"] not in (0, KILLED), container.logs().decode()


def test_generate_then_train_ends_with_a_drafter(pods, variant):
    run = f"s3://runs/{variant}"
    pods.run(f"generate:{variant}", run=run, limit=40, **ANSWERS)
    assert len(stored_ids(pods.objects(f"{variant}/data/"))) == 40
    assert "Acceptance length" in pods.run(f"train:{variant}", run=run, **RECIPE)
    assert pods.objects(f"{variant}/drafter/model.safetensors")


def test_arguments_are_run_in_place_of_the_job(pods):
    assert pods.run("generate:cpu", "sh", "-c", "echo instead; exit 7", code=7) == "instead\n"


def test_a_mistake_ends_the_container_with_its_remedy(pods):
    assert "Did you mean DRAFTPOD_EPOCHS?" in pods.run("train:cpu", run="s3://runs/mistake", epoks=1, code=2)


def test_the_holder_of_the_key_gets_a_working_shell_in_the_gpu_image(pods, tmp_path):
    for name in ("owner", "stranger"):
        shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name)
    key = {"PUBLIC_KEY": (tmp_path / "owner.pub").read_text()}
    container = pods.start("train:gpu", "sleep", "infinity", variables=key)
    wait_for(lambda: b"listening on port 22" in container.logs(), container)

    def ssh(name, command):
        script = 'umask 077; echo "$1" >/key; ssh -qi /key -oBatchMode=yes -oStrictHostKeyChecking=no 127.0.0.1 "$0"'
        code, output = container.exec_run(["sh", "-c", script, command, (tmp_path / name).read_text()])
        return code, output.decode().split()

    look = "command -v draftpod; printenv CUDA_HOME"
    for command in (look, f"bash --login -c '{look}'"):
        assert ssh("owner", command) == (0, ["/opt/venv/bin/draftpod", "/usr/local/cuda"])
    assert ssh("stranger", look) == (255, [])


def test_generation_that_is_stopped_loses_and_repeats_nothing(pods):
    run, settings = "s3://runs/stopped", ANSWERS | {"max_new_tokens": 96}
    first = pods.start("generate:cpu", run=run, streams=1, **settings)  # slow enough to be caught in the middle
    reported = wait_for(lambda: status(pods, "stopped").get("progress", {}).get("done"), first)
    stop(first)
    before = pods.objects("stopped/data/")
    assert reported <= status(pods, "stopped")["progress"]["done"] == len(stored_ids(before)) < PROMPTS

    assert f"resuming at {len(stored_ids(before))} of {PROMPTS}" in pods.run("generate:cpu", run=run)
    after = pods.objects("stopped/data/")
    assert before.items() < after.items()
    assert len(stored_ids(after)) == len(set(stored_ids(after))) == PROMPTS


def test_training_that_is_stopped_ends_with_the_same_drafter(pods):
    recipe = RECIPE | {"epochs": 4}
    pods.run("train:cpu", run="s3://runs/straight", limit=80, **ANSWERS, **recipe)
    run = "s3://runs/broken"
    first = pods.start("train:cpu", run=run, data="s3://runs/straight", checkpoint_minutes=0, **recipe)
    checkpoints = pods.bucket.objects.filter(Prefix="broken/checkpoints/")
    wait_for(lambda: any(entry.key.endswith("manifest.json") for entry in checkpoints), first)
    stop(first)
    assert not pods.objects("broken/done/train.json")

    assert re.search(r"resuming at step [1-9]", pods.run("train:cpu", run=run))
    (ours,), (theirs,) = (pods.objects(f"{name}/drafter/model.safetensors").values() for name in ("broken", "straight"))
    assert ours == theirs


def test_a_memory_limit_shows_in_the_plan(pods):
    plan = pods.run("train:cpu", "draftpod", "plan", "train", memory="5g", model="/toy", **RECIPE)
    assert re.search(r"^machine .*\b5(\.0)? GiB RAM", plan, re.MULTILINE), plan
    assert "Use a pod with more" in pods.run(
        "train:cpu", "draftpod", "plan", "train", memory="1g", model="/toy", code=2
    )


def test_no_secret_reaches_a_log_the_run_or_a_template(pods):
    planted = {name: secrets.token_hex(16) for name in ("HF_TOKEN", "RUNPOD_API_KEY", "VAST_API_KEY")}
    wrong_key, job = secrets.token_hex(16), {"run": "s3://runs/secret", "limit": 24, **ANSWERS, **RECIPE}
    seen = [pods.run("train:cpu", variables=planted, **job)]
    seen.append(pods.run("train:cpu", variables=planted | {"AWS_SECRET_ACCESS_KEY": wrong_key}, code=2, **job))
    for provider in ("runpod", "vast"):
        seen.append(pods.run("train:cpu", "draftpod", "template", provider, "train", variables=planted, **job))
        assert "AWS_SECRET_ACCESS_KEY" in seen[-1]
    stored = pods.objects("secret/")
    assert "secret/status.json" in stored and any("/logs/" in key for key in stored)

    everything = b"".join([*map(str.encode, seen), *stored.values()])
    for secret in (*planted.values(), wrong_key, pods.variables["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in everything


def test_the_dry_run_ends_with_a_drafter_and_a_second_does_no_work(engine):
    project = f"draftpod-test-{secrets.token_hex(4)}"
    variables = os.environ | {"COMPOSE_PROJECT_NAME": project}
    listing = "cd /store/draftpod && find . -type f -printf '%p %s %T@\\n' | sort"

    def bucket():
        options = {"volumes": [f"{project}_store:/store:ro"], "network_mode": "none", "remove": True}
        return engine.containers.run("draftpod-base:cpu", ["sh", "-c", listing], **options).decode()

    try:
        first, filled = shell("make", "dry-run", env=variables), bucket()
        second = shell("make", "dry-run", env=variables)
        assert "Acceptance length" in first and "cpu/drafter/model.safetensors" in filled
        assert second.count("already finished") == 2 and bucket() == filled
    finally:
        shell("make", "dry-run-clean", env=variables)


def test_compose_publishes_ports_on_loopback_alone():
    services = json.loads(shell("docker", "compose", "--profile=gpu", "config", "--format=json"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
