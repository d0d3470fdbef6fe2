"""Plans for Qwen3.6-27B on machines that people really rent."""

import pytest

from draftpod.errors import UnfitHostError, UserError
from draftpod.machine.catalog import hypothetical_machine
from draftpod.machine.hardware import GIB
from draftpod.machine.health import nccl_env
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import find_model
from draftpod.model.target.shape import TargetShape
from draftpod.plan.generate import plan_generation
from draftpod.plan.server.spec import RequestLengths, ServerSpec
from draftpod.plan.train import SUPERVISOR_RAM, PlanFeedback, plan_training
from draftpod.plan.workload import Workload
from draftpod.settings import Settings
from tests.support.files import shared


def changed(machine, gpu, **changes):
    gpus = [one.model_copy(update=changes) if index == gpu else one for index, one in enumerate(machine.gpus)]
    return machine.model_copy(update={"gpus": tuple(gpus)})


def training(machine, target, feedback=None, **settings):
    settings = Settings(precision="bf16", **settings)
    work = Workload.typical(target, DrafterShape.for_target(target, settings, 0), settings, 2e9, 8192)
    return plan_training(machine, work, settings, feedback)


def split(plan):
    return len(plan["target_gpus"]), len(plan["drafter_gpus"])


def test_these_tests_plan_for_the_real_shape(qwen):
    assert TargetShape.from_model(find_model(str(shared("qwen3.6-27b")))) == qwen


def test_a_request_takes_what_sglang_reports(qwen):
    lengths = RequestLengths.typical(1000)
    assert ServerSpec(qwen, "bf16", lengths).kv_bytes_per_token(1) == 65_536
    assert ServerSpec(qwen, "bf16", lengths).state_bytes == pytest.approx(154.7e6, rel=0.01)
    assert ServerSpec(qwen, "fp8", lengths).weight_bytes == pytest.approx(28.5e9, rel=0.04)


def test_the_mtp_heads_own_embedding_and_head_take_nothing_from_the_kv_cache(plan):
    """SGLang sizes its pools while they still hold 4.7 GiB."""
    candidates = plan("generate", "1xH100").json["candidates"]
    assert {(one["speculative_algorithm"], one["mem_fraction_static"]) for one in candidates} == {
        (None, 0.85),
        ("EAGLE", 0.91),
    }


def test_fp8_for_everything_is_one_setting_that_the_plan_prices_and_never_takes(plan):
    usual = plan("generate", "1xH200", price=4).json
    narrow = plan("generate", "1xH200", price=4, generate_precision="fp8-all").json
    flags = {name: narrow["candidates"][0][name] for name in ("quantization", "kv_cache_dtype", "mamba_ssm_dtype")}
    assert flags == {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3", "mamba_ssm_dtype": "bfloat16"}
    assert not any(candidate[name] for candidate in usual["candidates"] for name in flags)
    saving = (usual["seconds"] - narrow["seconds"]) / 3600 * 4
    (hint,) = (reason for reason in usual["reasons"] if reason["topic"] == "cheaper")
    assert f"${saving:,.0f}" in hint["why"]


@pytest.mark.parametrize(
    ("gpus", "settings", "servers"),
    [
        ("7xB200", {}, [[0], [1], [2], [3], [4], [5], [6]]),
        ("8xRTX-PRO-6000", {}, [[0], [1], [2], [3], [4], [5], [6], [7]]),
        ("4xRTX-PRO-6000", {}, [[0], [1], [2], [3]]),
        ("1xH200", {}, [[0]]),
        ("2xA40", {"ram": 2000}, [[0, 1]]),
        ("8xRTX-4090", {}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("4xH200", {"server_gpus": 2}, [[0, 1], [2, 3]]),
    ],
)
def test_servers(plan, gpus, settings, servers):
    planned = plan("generate", gpus, **settings).json
    assert (planned["servers"], planned["precision"]) == (servers, "bf16")
    assert all(reason["why"] for reason in planned["reasons"])


@pytest.mark.parametrize(
    ("gpus", "settings", "layout", "precision"),
    [
        ("7xB200", {}, "shared", "fp8"),
        ("7xB200", {"recipe": "paper"}, "shared", "fp8"),
        ("6xB200", {"precision": "fp16"}, "shared", "fp16"),
        ("8xH200", {}, "shared", "fp8"),
        ("8xH200", {"no_nvlink": True}, "split", "fp8"),  # so short a step is not worth eight gradients over PCIe
        ("8xRTX-PRO-6000", {}, "split", "fp8"),
        ("8xRTX-PRO-6000", {"recipe": "draftpod"}, "shared", "fp8"),
        ("8xRTX-PRO-6000", {"precision": "bf16"}, "split", "bf16"),
        ("8xRTX-PRO-6000", {"precision": "bf16", "recipe": "paper"}, "shared", "bf16"),
        ("8xRTX-PRO-6000", {"precision": "fp16", "recipe": "paper"}, "split", "fp16"),  # twice the traffic
        ("4xRTX-PRO-6000", {}, "shared", "fp8"),
        ("1xH200", {}, "shared", "fp8"),
        ("1xH100", {}, "shared", "fp8"),
        ("2xH100", {"precision": "bf16"}, "split", "bf16"),
        ("2xA100", {}, "split", "bf16"),
    ],
)
def test_training_uses_every_gpu(plan, gpus, settings, layout, precision):
    planned = plan("train", gpus, **settings).json
    assert {*planned["target_gpus"], *planned["drafter_gpus"]} == set(range(int(gpus[0])))
    assert (planned["layout"], planned["precision"]) == (layout, precision)
    assert (planned["target_gpus"] == planned["drafter_gpus"]) == (layout == "shared")


@pytest.mark.parametrize(("targets", "drafters"), [([0, 1, 2, 3, 4, 5, 6], [7]), ([0, 1, 2], [3]), ([0, 1], [2, 3])])
def test_a_split_is_honoured_when_set(plan, targets, drafters):
    named = {"target_gpus": ",".join(map(str, targets)), "drafter_gpus": ",".join(map(str, drafters))}
    for settings in named, {"drafter_gpus": named["drafter_gpus"]}:
        planned = plan("train", f"{len(targets + drafters)}xRTX-PRO-6000", **settings).json
        assert (planned["target_gpus"], planned["drafter_gpus"]) == (targets, drafters)


@pytest.mark.parametrize(
    ("stage", "gpus", "settings", "words"),
    [
        ("train", "2xA40", {"ram": 2000}, "or one with 66 GiB for the target (H100"),
        ("train", "2xRTX-3090", {"ram": 251}, "It would take"),
        ("generate", "2xRTX-3090", {"ram": 251}, "2 GPUs with 32 GiB (A40)"),
        ("generate", "2xRTX-4090", {}, "only fp8 would fit. If you will also serve the model in fp8, set --generate-"),
        ("generate", "4xRTX-3090", {"precision": "fp8"}, "capability 8.9"),
        ("generate", "1xH100", {"max_new_tokens": 81_920}, "21 GiB for 8 requests at this --max-new-tokens"),
        ("generate", "3xH200", {"server_gpus": 3}, "can be 1 or 2 or 4 or 8"),
        ("generate", "1xH100", {"streams": 500}, "--streams 500 does not fit"),
        ("train", "1xH100", {"layout": "shared", "precision": "bf16"}, "Training as set does not fit"),
        ("train", "1xH200", {"chunk_anchors": 8192}, "Training as set does not fit"),
        ("train", "4xH200", {"drafter_gpus": 4}, "GPUs are 0 to 3"),
        ("train", "8xH200", {"ram": 16}, "of RAM to run 8 processes"),
        ("train", "1xH200", {"ram": 24, "workers": 100}, "100 workers and 1 loader do not fit"),
        ("train", "2xA100", {"precision": "fp8"}, "cannot use fp8 here: the card has none"),
        ("train", "2xH300", {}, "The cards: B200"),
    ],
)
def test_a_refusal_says_what_it_would_take(plan, stage, gpus, settings, words):
    outcome = plan(stage, gpus, **settings)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


@pytest.mark.parametrize(
    ("gpus", "settings", "measured"),
    [
        ("1xH200", {"recipe": "paper", "precision": "bf16"}, 5391),
        ("1xH200", {"recipe": "paper"}, 8508),
        ("1xH200", {"recipe": "draftpod"}, 7268),
        ("1xH200", {"anchors": 1254}, 7507),
        ("1xH100", {"recipe": "paper"}, 8133),
        ("1xH100", {"recipe": "draftpod"}, 6953),
    ],
)
def test_the_estimate_is_near_what_these_cards_measured(plan, gpus, settings, measured):
    assert plan("train", gpus, **settings).json["tokens_per_second"] == pytest.approx(measured, rel=0.02)


def test_muon_slows_a_step_of_few_rows(plan):
    def slowdown(recipe):
        few, many = (plan("train", "1xH200", recipe=recipe, batch_size=rows).json for rows in (4, 32))
        return many["tokens_per_second"] / few["tokens_per_second"]

    assert slowdown("paper") == pytest.approx(1)
    assert slowdown("draftpod-2") == pytest.approx(1.36, abs=0.02)  # a third of a second for each 8,192 tokens


def test_a_card_that_only_fp8_fits_says_that_fp8_was_refused(qwen):
    with pytest.raises(UserError, match="cannot use fp8, since the target failed"):
        training(hypothetical_machine("1xH100"), qwen, PlanFeedback(fp8_refusal="the target failed"))


def test_fp8_is_planned_only_when_asked_for(plan):
    assert "fp8" not in plan("generate", "2xRTX-3090").err  # that card has none
    planned = plan("generate", "2xRTX-4090", generate_precision="fp8").json
    assert (planned["servers"], planned["precision"]) == ([[0, 1]], "fp8")


def test_eight_h100s_stay_inside_64_gib_and_64_mb_of_shared_memory(qwen):
    roomy = hypothetical_machine("8xH100")
    tight = hypothetical_machine("8xH100", 64).model_copy(update={"shm_bytes": 64 * 2**20})
    tight_ram, roomy_ram = (plan_generation(one, qwen, Settings(), 1e9).host.ram_bytes for one in (tight, roomy))
    assert max(tight_ram, training(tight, qwen).host.ram_bytes) <= 64 * GIB < roomy_ram
    assert len(plan_generation(tight, qwen, Settings(), 1e9).servers) == len(training(tight, qwen).gpu_bytes) == 8
    assert nccl_env(tight)["NCCL_SHM_DISABLE"] == "1"  # NCCL is all that would use /dev/shm
    assert nccl_env(roomy) == {"NCCL_NVLS_ENABLE": "0"}


def test_a_large_host_with_few_pids_gets_few_threads(qwen):
    host = training(hypothetical_machine("8xH200").model_copy(update={"cpus": 384, "pids": 512}), qwen).host
    assert 8 * 3 * host.threads + 4 * host.workers < 512 - 8 * 24


def test_the_best_split_follows_from_the_rates(plan):
    users = {"target_rate": 3600, "drafter_rate": 25_000, "layout": "split", "tokens": 1.87e9, "price": 10}
    users |= {"recipe": "draftpod"}
    eight = plan("train", "8xRTX-PRO-6000", **users).json
    assert split(eight) == (7, 1)
    assert eight["seconds"] / 86_400 == pytest.approx(5.1, rel=0.05)
    assert "5.2 days and $1,247" in eight["reasons"][-1]["why"]
    assert split(plan("train", "4xRTX-PRO-6000", **users).json) == (3, 1)
    for target_rate, drafter_rate in (8878, 7324), (11_952, 9802), (19_401, 15_042):
        rates = {"target_rate": target_rate, "drafter_rate": drafter_rate}
        assert split(plan("train", "8xH200", layout="split", **rates).json) == (4, 4)


def test_gradients_cost_more_over_pcie_and_far_more_through_sockets(qwen):
    pcie = hypothetical_machine("8xRTX-PRO-6000")
    sockets = pcie.model_copy(update={"peer_to_peer": False, "shm_bytes": 64 * 2**20})
    machines = hypothetical_machine("8xRTX-PRO-6000", nvlink=True), pcie, sockets
    over_nvlink, over_pcie, through_sockets = (
        training(machine, qwen, layout="shared").tokens_per_second for machine in machines
    )
    assert over_nvlink > 1.1 * over_pcie
    assert over_pcie > 1.8 * through_sockets


def test_a_chunk_takes_a_whole_pack_where_that_is_only_a_little_larger_and_fits(plan):
    def chunk(gpus, **settings):
        return plan("train", gpus, **settings).json["chunk_anchors"]

    assert chunk("1xH200") == 4096
    assert chunk("1xH200", anchors=1200) == 4 * 1200
    assert chunk("1xH200", anchors=1200, pack_tokens=16384) == 4096
    assert chunk("1xH100", anchors=1200) == 1024


def test_the_plan_says_when_it_is_the_pack_that_shortens_the_rows(plan):
    assert "a row has to fit in --pack-tokens" in plan("train", "8xB200", pack_tokens=16384).out


def test_a_split_is_not_timed_while_it_lives_on_its_head_start(qwen):
    assert training(hypothetical_machine("8xH200"), qwen).warm_up_steps == 1
    assert training(hypothetical_machine("8xH200"), qwen, drafter_gpus="7").warm_up_steps * 32 * 2048 > 2 * 7 * 6 * 8192


def test_nvlink_neighbours_share_a_server(qwen):
    bridged = hypothetical_machine("4xA40").model_copy(update={"nvlinks": ((0, 2), (1, 3))})
    assert plan_generation(bridged, qwen, Settings(), 1e9).servers == ((0, 2), (1, 3))


def test_a_bad_gpu_is_left_out_and_the_others_keep_their_numbers(qwen):
    machine = changed(hypothetical_machine("4xB200"), 1, fault="a matmul gave a wrong result")
    assert plan_generation(machine, qwen, Settings(), 1e9).servers == ((0,), (2,), (3,))
    assert training(machine, qwen).arrangement.gpus == (0, 2, 3)
    with pytest.raises(UnfitHostError, match="GPU 1 is named"):
        training(machine, qwen, drafter_gpus="1")


def test_memory_that_others_hold_shrinks_the_plan_or_makes_the_host_unfit(qwen):
    idle = hypothetical_machine("1xH200")
    assert training(changed(idle, 0, free_bytes=114 * GIB), qwen).chunk_anchors < training(idle, qwen).chunk_anchors
    with pytest.raises(UnfitHostError, match="Other programs"):
        training(changed(idle, 0, free_bytes=60 * GIB), qwen)
    assert training(changed(hypothetical_machine("2xH100"), 0, free_bytes=50 * GIB), qwen).drafter_gpus == (0,)


def test_each_overflow_makes_the_plan_smaller(qwen):
    on_gpu = [training(hypothetical_machine("2xH100"), qwen, PlanFeedback(gpu_overflows=count)) for count in range(3)]
    in_ram = [training(hypothetical_machine("2xH100"), qwen, PlanFeedback(ram_overflows=count)) for count in range(3)]
    assert on_gpu[0].gpu_bytes[1] > on_gpu[1].gpu_bytes[1] > on_gpu[2].gpu_bytes[1]
    assert in_ram[0].host.ram_bytes > in_ram[1].host.ram_bytes > in_ram[2].host.ram_bytes


OVERRIDES = """
workers: 3
machines:
  - when: {ram: 200-300}
    use: {workers: 8}
  - when: {gpu: RTX PRO 6000, gpus: 4}
    use: {drafter_gpus: 3}
"""


def test_the_config_file_overrides_settings_for_a_class_of_machine(plan, tmp_path):
    (tmp_path / "overrides.yaml").write_text(OVERRIDES)

    def planned(gpus, **settings):
        return plan("train", gpus, config=tmp_path / "overrides.yaml", **settings).json

    assert [planned("1xH200", ram=ram)["host"]["workers"] for ram in (199, 251, 301)] == [3, 8, 3]
    assert planned("1xH200", ram=251, workers=5)["host"]["workers"] == 5
    assert split(planned("4xRTX-PRO-6000")) == (3, 1) != split(planned("4xH100"))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("{when: {ram: 1-9}, use: {epochs: 1}}", "must not depend on the machine"),
        ("{when: {ram: 1-9}, use: {worker: 1}}", "Did you mean workers?"),
        ("{when: {ram: 1-9}, use: {workers: many}}", "workers in `machines` cannot be 'many'"),
        ("{when: {memory: 9}, use: {}}", "At 0.when.memory"),
    ],
)
def test_a_bad_override_is_refused_on_any_machine(plan, override, words):
    outcome = plan("train", "1xH200", machines=f"[{override}]")
    assert outcome.code == 2 and words in outcome.err


def test_planned_ram_is_near_what_three_processes_of_the_27bs_shape_took(qwen):
    plan = training(hypothetical_machine("3xH200"), qwen, target_gpus="0,1", drafter_gpus="2", workers=16)
    assert (plan.host.ram_bytes - SUPERVISOR_RAM) / 2**30 == pytest.approx(17.8, rel=0.05)
