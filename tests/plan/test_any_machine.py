"""For any machine and model, a plan fits, or there is a refusal with a reason."""

import random
from collections import Counter
from itertools import combinations

import pytest

from draftpod.errors import UnfitHostError, UserError
from draftpod.machine.catalog import CARDS, hypothetical_machine
from draftpod.machine.hardware import GIB
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.shape import BYTES_PER_VALUE, TargetShape
from draftpod.plan.generate import plan_generation
from draftpod.plan.host_resources import FIXED_PIDS
from draftpod.plan.server.spec import RequestLengths, ServerSpec
from draftpod.plan.train import plan_training
from draftpod.plan.workload import Workload
from draftpod.settings import Settings
from tests.plan.conftest import QWEN_27B

CASES = 400
RELATIVES = {"llama": "gemma3_text", "qwen3_moe": "gpt_oss", "qwen3_5_moe_text": "qwen3_next"}


def random_machine(rng):
    count, card = rng.randint(1, 9), rng.choice(list(CARDS))
    machine, gpus = hypothetical_machine(f"{count}x{card}", rng.choice([8, 32, 64, 250, 2000])), []
    for gpu in machine.gpus:
        if rng.random() < 0.1:
            gpu = hypothetical_machine(rng.choice(list(CARDS))).gpus[0]
        free = int(gpu.free_bytes * rng.choice([1] * 8 + [0.7, 0.2]))
        gpus.append(gpu.model_copy(update={"free_bytes": free, "fault": "broken" if rng.random() < 0.05 else None}))
    link_probability = rng.choice([0, 0.3, 1])
    links = tuple(pair for pair in combinations(range(count), 2) if rng.random() < link_probability)
    limits = {"cpus": rng.choice([2, 46, 384]), "pids": rng.choice([None, None, 256, 1024])}
    return machine.model_copy(update={"gpus": tuple(gpus), "nvlinks": links, **limits})


def random_target(rng):
    hidden, layers = rng.choice([512, 2048, 4096, 5120, 8192]), rng.choice([4, 28, 64])
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    sizes |= {"vocab_size": rng.choice([32_000, 248_320]), "num_attention_heads": rng.choice([12, 24, 32])}
    config = QWEN_27B | sizes | {"layer_types": QWEN_27B["layer_types"][:layers]}
    if rng.random() < 0.5:
        config = {name: value for name, value in config.items() if "linear" not in name} | {"model_type": "llama"}
    if rng.random() < 0.3:
        family = "qwen3_moe" if config["model_type"] == "llama" else "qwen3_5_moe_text"
        experts = {"num_experts": rng.choice([8, 128]), "num_experts_per_tok": 4, "moe_intermediate_size": hidden // 4}
        config |= experts | {"model_type": family}
    if rng.random() < 0.3:
        config |= {"model_type": RELATIVES.get(config["model_type"], config["model_type"])}
    if rng.random() < 0.4:
        config["quantization_config"] = {"quant_method": rng.choice(["fp8", "nvfp4", "mxfp4", "awq"])}
    return TargetShape.from_config(config)


def plans(make_plan):
    outcomes = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        machine, target = random_machine(rng), random_target(rng)
        try:
            plan = make_plan(machine, target, rng)
        except (UserError, UnfitHostError) as refusal:
            assert any(words in str(refusal) for words in ("It would take", "Other programs", "No GPU")), refusal
            outcomes["refused"] += 1
            continue
        outcomes["planned"] += 1
        assert plan.host.ram_bytes <= machine.free_ram_bytes
        assert all(reason.why for reason in plan.reasons)
        yield machine, target, plan
    assert min(outcomes["planned"], outcomes["refused"]) > CASES / 5


def test_training():
    def make_plan(machine, target, rng):
        settings = Settings(block_size=rng.choice([4, 16]), anchors=rng.choice([32, 512]))
        work = Workload.typical(
            target, DrafterShape.for_target(target, settings, 0), settings, 1e9, rng.choice([500, 8192])
        )
        return plan_training(machine, work, settings)

    cases = list(plans(make_plan))
    assert set(RELATIVES.values()) < {target.family for _, target, _ in cases}
    assert any(plan.target_group_size > 1 for *_, plan in cases)
    for machine, target, plan in cases:
        processes = plan.arrangement.processes
        assert sorted(process.gpu for process in processes) == list(machine.usable)  # each has exactly one
        assert plan.target_gpus and plan.drafter_gpus
        assert len(processes) * (FIXED_PIDS + plan.host.threads) + plan.host.workers <= (machine.pids or 1e9)
        drafter = DrafterShape.for_target(target, Settings(), 0)
        assert len(plan.target_gpus) % plan.target_group_size == 0
        assert plan.target_group_size == 1 or plan.layout == "split"
        assert not plan.fp8_weights or (plan.precision == "fp8" and not target.quantized)
        stages = [plan.layers_of_stage(stage) for stage in range(plan.target_group_size)]
        assert [layer for layers in stages for layer in layers] == list(range(plan.target_layer_ids[-1] + 1))
        bits = target.quantization.bits_per_weight if target.quantization else 8 * BYTES_PER_VALUE[plan.precision]
        for process in processes:
            layers = stages[process.stage]
            parameters = target.parameters(layers.stop) - target.parameters(layers.start)
            weights = bits / 8 * parameters if process.target else 0
            least = weights + (8 + 8 / len(plan.drafter_gpus)) * drafter.parameters * process.drafter + GIB
            assert least < plan.gpu_bytes[process.gpu] < machine.gpus[process.gpu].free_bytes


def test_generation():
    for machine, target, plan in plans(lambda machine, target, _: plan_generation(machine, target, Settings(), 1e9)):
        used = [gpu for server in plan.servers for gpu in server]
        assert len(used) == len(set(used)) > 0
        assert set(used) <= set(machine.usable)
        for server in plan.servers:
            assert target.heads % len(server) == 0
            request_bytes = ServerSpec(target, "bf16", RequestLengths.typical(4096)).request_bytes(len(server))
            bits = target.quantization.bits_per_weight if target.quantization else 16
            need = bits / 8 * target.parameters() + plan.streams * request_bytes
            assert all(need / len(server) <= 0.85 * machine.gpus[gpu].free_bytes for gpu in server)
        assert plan.tokens_per_second * plan.seconds == pytest.approx(1e9)
