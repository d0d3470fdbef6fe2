"""Plans for targets that are quantized, sparse, or larger than a GPU."""

import json
from dataclasses import replace

import pytest

from draftpod.errors import UserError
from draftpod.machine.catalog import hypothetical_machine
from draftpod.machine.hardware import GIB
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.shape import TargetShape
from draftpod.plan.memory import Footprint
from draftpod.plan.rates import estimate_training_rates
from draftpod.plan.train import plan_training
from draftpod.plan.workload import Workload
from draftpod.settings import Settings
from tests.plan.conftest import QWEN_27B
from tests.support.files import shared

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
SMALL_EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
}


def workload(config):
    target = TargetShape.from_config(config)
    return Workload.typical(target, DrafterShape.for_target(target, Settings(), 0), Settings(), 1e9, 2048)


def estimated(config, card="H200", precision="fp8", pack_tokens=8192, fp8_weights=False):
    footprint = Footprint(workload(config), precision, "cuda", pack_tokens, 512, True, fp8_weights)
    return estimate_training_rates(hypothetical_machine(card).gpus[0], footprint)


def planned(config, gpus, **settings):
    return plan_training(hypothetical_machine(gpus), workload(config), Settings(**settings))


@pytest.mark.parametrize("gpus", ["8xH200", "8xRTX-PRO-6000"])
def test_the_70b_in_bf16_lies_on_pairs_of_gpus(gpus):
    plan = planned(LLAMA_70B, gpus, precision="bf16")
    assert (plan.target_group_size, plan.fp8_weights) == (2, False)
    assert sorted(plan.target_gpus + plan.drafter_gpus) == list(range(8))


def test_the_70b_in_fp8_never_has_to_fit_in_bf16():
    plan = planned(LLAMA_70B, "1xH200")
    assert (plan.precision, plan.fp8_weights, plan.target_as_served) == ("fp8", True, False)
    assert not planned(QWEN_27B, "1xH200").fp8_weights  # its parity check can compare with the bf16 weights


def test_a_group_is_made_of_nvlink_neighbours():
    machine = hypothetical_machine("6xH100").model_copy(update={"nvlinks": ((0, 3), (1, 4), (2, 5))})
    plan = plan_training(machine, workload(QWEN_27B), Settings(target_group_size=2))
    assert set(zip(plan.target_gpus[::2], plan.target_gpus[1::2], strict=True)) <= set(machine.nvlinks)


@pytest.mark.parametrize("settings", [{"layout": "shared"}, {"target_gpus": "0,1,2"}, {"drafter_gpus": "0"}])
def test_groups_that_the_named_gpus_cannot_form_are_refused(settings):
    with pytest.raises(UserError, match="a multiple of 2 GPUs"):
        planned(QWEN_27B, "4xH200", target_group_size=2, **settings)


@pytest.mark.parametrize(
    ("config", "gpus", "served_in_fp8", "expected"),
    [
        (QWEN_27B, "1xH200", False, (1, False, True)),
        (QWEN_27B, "1xH200", True, (1, True, True)),
        (LLAMA_70B, "4xRTX-PRO-6000", False, (2, False, True)),
        (LLAMA_70B, "1xH200", False, (1, True, False)),
    ],
)
def test_an_evaluation_has_the_weights_that_will_be_served_where_they_fit(config, gpus, served_in_fp8, expected):
    work = replace(workload(config), evaluates_only=True, served_in_fp8=served_in_fp8)
    plan = plan_training(hypothetical_machine(gpus), work, Settings())
    assert (plan.target_group_size, plan.fp8_weights, plan.target_as_served) == expected


@pytest.mark.parametrize(
    ("name", "min_gibibytes", "mlp_width"),
    [("gpt-oss-120b", 60, 8640), ("qwen3.6-35b-a3b", 64, 6144), ("qwen3.6-27b-nvfp4", 17, 17408)],
)
def test_a_target_trains_on_one_h200_with_all_its_weights_counted(name, min_gibibytes, mlp_width):
    config = json.loads((shared(f"models/{name}") / "config.json").read_text())
    plan = planned(config, "1xH200")
    drafter = workload(config).drafter
    assert drafter.intermediate_size == mlp_width
    assert plan.gpu_bytes[0] > min_gibibytes * GIB + 8 * drafter.parameters
    assert (plan.precision, plan.fp8_weights) == ("fp8", False)


def test_fp8_has_room_for_the_tenth_of_the_layers_that_may_stay_in_bf16():
    def running_bytes(precision):
        return Footprint(workload(LLAMA_70B), precision, "cuda", 8192, 512, uses_muon=True)._running_bytes(range(80))

    assert running_bytes("fp8") / running_bytes("bf16") == pytest.approx(0.9 / 2 + 0.1)


@pytest.mark.parametrize(
    ("name", "measured_rate", "measured_gibibytes"),
    [
        ("qwen3.6-35b-a3b", 27_642, 84.4),
        ("qwen3.6-27b-fp8", 8402, 95.3),
        ("qwen3.6-27b-nvfp4", 8337, 85.1),
    ],
)
def test_the_plan_is_near_what_an_h200_measured(draftpod, name, measured_rate, measured_gibibytes):
    plan = draftpod("plan", "train", model=shared(f"models/{name}"), gpus="1xH200", recipe="paper", json=True).json
    assert plan["tokens_per_second"] == pytest.approx(measured_rate, rel=0.02)
    assert plan["gpu_bytes"]["0"] == pytest.approx(measured_gibibytes * GIB, rel=0.02)


def test_a_faster_card_does_not_hurry_a_target_that_waits_for_the_host():
    h200, b200 = (estimated(LLAMA_70B | SMALL_EXPERTS, card) for card in ("H200", "B200"))
    assert b200.target == h200.target
    assert b200.drafter > 2 * h200.drafter


def test_larger_packs_hurry_such_a_target():
    small, large = (planned(LLAMA_70B | SMALL_EXPERTS, "2xH200", pack_tokens=size) for size in (2048, 8192))
    assert large.tokens_per_second > 2 * small.tokens_per_second


def test_quantized_experts_slow_the_target():
    config = LLAMA_70B | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 1}
    as_shipped = estimated(config | {"quantization_config": {"quant_method": "fp8"}})
    assert as_shipped.target == estimated(config, fp8_weights=True).target < 0.8 * estimated(config).target


def test_fp8_does_not_speed_up_experts():
    def gain(config):
        return estimated(config).target / estimated(config, precision="bf16").target

    mostly_experts = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 8}
    assert gain(LLAMA_70B | mostly_experts) < 1.02 < 1.5 < gain(LLAMA_70B)


@pytest.mark.parametrize(
    ("family", "experts", "mlp_width"),
    [
        ("gemma4_text", {"num_experts": 128}, 3 * 2816),
        ("deepseek_v3", {"n_routed_experts": 64}, 3 * 2816),
        ("gemma4_text", {"num_experts": None}, 2112),
    ],
)
def test_a_drafter_does_not_copy_the_dense_mlp_beside_experts_of_an_unknown_layout(family, experts, mlp_width):
    config = LLAMA_70B | {"model_type": family, "hidden_size": 2816, "intermediate_size": 2112} | experts
    assert workload(config).drafter.intermediate_size == mlp_width
