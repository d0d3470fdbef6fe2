"""The model card's command, on real SGLang, for Qwen3.6-27B's shape with random weights."""

import asyncio
import json
import re
import shlex
import sys

import pytest

from draftpod.generate.engines.base import Request
from draftpod.generate.engines.load import run_together
from draftpod.generate.engines.sglang_client import SglangEngine, is_listening, open_session
from draftpod.generate.engines.sglang_server import LOOPBACK, RANDOM_WEIGHTS, _free_ports, loopback_env
from draftpod.machine.child import Child
from draftpod.machine.probe import probe
from draftpod.model.drafter_config import drafter_config
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import find_model
from draftpod.model.speculation import Speculation
from draftpod.model.target.shape import TargetShape
from draftpod.plan.server.serving import ServeCommand, serving_groups, serving_spec
from draftpod.settings import Settings
from draftpod.train.supervisor.model_card import model_card
from draftpod.train.supervisor.progress import TrainingProgress
from tests.support.files import shared

pytestmark = pytest.mark.gpu
ANSWER_TOKENS = 160  # SGLang logs every 40th decode step


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_cards_command_starts_and_runs_as_many_requests_as_it_says(tmp_path, precision):
    machine = probe()
    model = find_model(str(shared("qwen3.6-27b")))
    target = TargetShape.from_model(model)
    settings = Settings(generate_precision=precision)
    drafter = DrafterShape.for_target(target, settings, mask_token=target.vocab_size - 1)
    spec = serving_spec(target, settings, Speculation.with_drafter(drafter))
    if not (machine.has_sglang and serving_groups(machine, spec)):
        pytest.skip("needs SGLang, and GPUs with room for the 27B")
    (tmp_path / "config.json").write_text(json.dumps(drafter_config(drafter, target)))
    command = ServeCommand.sized_for(machine, model, spec)
    card = model_card(model, drafter, settings, 1, command, TrainingProgress(steps=1))
    (printed,) = re.findall(r"python (-m sglang.*)", card)
    promised = int(re.search(r"--max-running-requests (\d+)", printed)[1])
    print(printed)

    port, nccl_port = _free_ports(2)
    words = shlex.split(printed.replace("./drafter", str(tmp_path)))
    words += [*RANDOM_WEIGHTS, "--host", LOOPBACK, "--port", str(port), "--nccl-port", str(nccl_port)]
    log = tmp_path / "server.log"

    async def overfill(server):
        async with open_session() as session, asyncio.timeout(1800):
            while not await is_listening(session, f"http://{LOOPBACK}:{port}", nccl_port):
                assert server.exit_code is None, server.log_tail(40)
                await asyncio.sleep(0.5)
            params = {"temperature": 1, "top_k": 20, "top_p": 0.95, "ignore_eos": True}
            engine = await SglangEngine.connect(session, f"http://{LOOPBACK}:{port}", promised, target, params)
            assert await engine.max_running_requests() == promised
            requests = [Request([index + 1] * 256, ANSWER_TOKENS, (0,)) for index in range(promised)]
            await run_together(map(engine.answer, requests))

    with Child([sys.executable, *words], log, loopback_env(tmp_path)) as server:
        asyncio.run(overfill(server))
    running = re.findall(r"Decode batch.*?#running-req: (\d+)", log.read_text())
    kv_tokens = int(re.search(r"max_total_num_tokens=(\d+)", log.read_text())[1])
    print(f"{max(map(int, running))} requests ran at once, with a KV cache of {kv_tokens:,} tokens")
    assert max(map(int, running)) == promised
    assert kv_tokens >= promised * spec.lengths.reserved
