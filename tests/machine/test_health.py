"""Broken GPUs and links, played by a shell script in the self-test's place; then the self-test itself, on the CPU."""

import pytest
import torch

from draftpod.errors import UnfitHostError
from draftpod.machine import gpu_selftest, health
from draftpod.machine.catalog import hypothetical_machine
from draftpod.machine.health import STARTED, check_gpus, nccl_env
from draftpod.machine.rental import NVLINK_VARIABLE

HANG = "exec sleep 600"
WRONG = "echo arrived with wrong bytes; exit 1"


@pytest.fixture
def check(monkeypatch, tmp_path):
    def with_script(script, hanging=(), driver="580.95.05", uses_collectives=True, **changes):
        """The script sees the check's name as $1."""
        monkeypatch.setattr(health, "SELFTEST_COMMAND", ["sh", "-c", f"echo {STARTED}; {script}", "self-test"])
        monkeypatch.setattr(health, "TIMEOUT_SECONDS", health.TIMEOUT_SECONDS | dict.fromkeys(hanging, 0.2))
        monkeypatch.setattr(health, "_cuda_major", lambda: "13")
        return check_gpus(
            hypothetical_machine("3xH100").model_copy(update={"driver": driver} | changes), tmp_path, uses_collectives
        )

    return with_script


def test_a_sound_host_passes_whole(check):
    machine = check("true")
    assert (machine.usable, machine.linked([0, 1, 2])) == ((0, 1, 2), True)


@pytest.mark.parametrize("fault", [WRONG, "kill -SEGV $$"])
def test_one_bad_gpu_is_left_out_and_takes_no_part_in_the_exchange(check, fault):
    machine = check(f"case $CUDA_VISIBLE_DEVICES in *1*) {fault};; esac")
    assert (machine.usable, machine.peer_to_peer) == ((0, 2), True)
    assert "wrong bytes" in machine.gpus[1].fault or "SIGSEGV" in machine.gpus[1].fault


@pytest.mark.parametrize(("fault", "hanging"), [(HANG, ["copy"]), (WRONG, [])], ids=["never returns", "wrong bytes"])
def test_broken_peer_to_peer_is_switched_off(check, fault, hanging):
    machine = check(f'if [ $1 != compute ] && [ -z "$NCCL_P2P_DISABLE" ]; then {fault}; fi', hanging)
    assert (machine.usable, machine.linked([0, 1])) == ((0, 1, 2), False)
    assert nccl_env(machine) == {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def test_broken_multicast_costs_no_nvlink(check):
    assert check('[ $1 != exchange ] || [ "$NCCL_NVLS_ENABLE" = 0 ]', rented_from="Vast").linked([0, 1, 2])


def test_a_rented_host_whose_nvlink_fails_is_unfit_and_one_that_never_had_any_is_not(check):
    script = f'if [ $1 != compute ] && [ -z "$NCCL_P2P_DISABLE" ]; then {WRONG}; fi'
    with pytest.raises(UnfitHostError, match="NVLink, which is part of its price, is broken: arrived with wrong"):
        check(script, rented_from="RunPod")
    assert not check(script, rented_from="RunPod", nvlinks=()).peer_to_peer


def test_a_host_that_shows_none_of_the_nvlink_in_its_offer_is_unfit(check, monkeypatch):
    monkeypatch.setenv(NVLINK_VARIABLE, "1")
    assert check("true").peer_to_peer
    with pytest.raises(UnfitHostError, match="priced with NVLink"):
        check("true", nvlinks=())


def test_a_gpu_that_has_left_the_switch_is_a_fault_and_one_without_a_bridge_is_not(check, monkeypatch):
    def cards(name):
        return tuple(gpu.model_copy(update={"name": name}) for gpu in hypothetical_machine("3xH100").gpus)

    monkeypatch.setenv(NVLINK_VARIABLE, "1")
    for bridged in "NVIDIA H100 NVL", "NVIDIA A100-PCIE-40GB", "NVIDIA RTX A6000":
        assert check("true", gpus=cards(bridged), nvlinks=((0, 1),)).peer_to_peer
    with pytest.raises(UnfitHostError, match="some of its GPUs have lost it"):
        check("true", gpus=cards("NVIDIA H100 80GB HBM3"), nvlinks=((0, 1),))


@pytest.mark.parametrize(
    ("script", "options", "cause"),
    [
        ("echo Error 802: system not yet initialized; exit 1", {}, "No GPU on this host works: Error 802"),
        (HANG, {"hanging": ["compute"]}, "the compute check hung"),
        (f"[ $1 = compute ] || {{ {WRONG}; }}", {}, "even through the host"),
        ("true", {"driver": "570.86.10"}, "driver 570.86.10, and CUDA 13 needs 580"),
    ],
)
def test_an_unfit_host_is_refused_with_the_cause(check, script, options, cause):
    with pytest.raises(UnfitHostError, match=cause):
        check(script, **options)


def test_links_that_will_not_be_used_do_not_count(check):
    assert check(f"[ $1 = compute ] || {{ {WRONG}; }}", uses_collectives=False).usable == (0, 1, 2)


@pytest.mark.parametrize("name", ["compute", "copy", "exchange"])
def test_the_self_test_passes_sound_devices_and_notices_one_wrong_value(monkeypatch, capsys, name):
    def with_one_wrong(values):
        values = values.clone()
        values.view(-1)[12345] += 1
        return values

    devices = ["cpu"] * (1 if name == "compute" else 2)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert gpu_selftest.main(name, *devices) == 0
    monkeypatch.setattr(torch.Tensor, "cpu", with_one_wrong)
    assert gpu_selftest.main(name, *devices) == 1
    assert "wrong" in capsys.readouterr().out.splitlines()[-1]
