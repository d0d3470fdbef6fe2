"""Checks that the GPUs work, before anything large is fetched."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from draftpod.console import counted, duration, say
from draftpod.errors import UnfitHostError
from draftpod.machine.catalog import has_nvswitch
from draftpod.machine.child import Child, describe_exit, python_module
from draftpod.machine.hardware import GIB, Gpu, Gpus, Machine
from draftpod.machine.rental import was_sold_with_nvlink

STARTED = "self-test started"
SELFTEST_COMMAND = python_module("draftpod.machine.gpu_selftest")
SELFTEST_ENV = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
TIMEOUT_SECONDS = {"compute": 30.0, "copy": 45.0, "exchange": 90.0}  # a sound host takes a fraction of these
IMPORT_TIMEOUT_SECONDS = 300.0  # not part of the above: a cold disk says nothing about the GPU
RAM_PER_CHECK = 2 * GIB
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA's major version


def check_gpus(machine: Machine, logs: Path, uses_collectives: bool) -> Machine:
    """Test each GPU, and return the machine with its faulty GPUs marked and peer-to-peer off if that is broken."""
    start = time.monotonic()
    _check_driver(machine.driver)
    max_workers = max(1, min(machine.cpus, machine.free_ram_bytes // RAM_PER_CHECK))

    def test_gpu(index: int) -> Gpu:
        gpu = machine.gpus[index]
        if gpu.fault:
            return gpu
        return gpu.model_copy(update={"fault": _run_selftest("compute", machine, (index,), logs)})

    with ThreadPoolExecutor(max_workers) as pool:
        gpus = tuple(pool.map(test_gpu, range(len(machine.gpus))))
    machine = machine.model_copy(update={"gpus": gpus})
    if not machine.usable:
        raise UnfitHostError(f"No GPU on this host works: {gpus[0].fault}. Use another host.")
    for index, gpu in enumerate(gpus):
        if gpu.fault:
            say("health", f"GPU {index} is left out", gpu.fault)
    if uses_collectives and len(machine.usable) > 1 and not any(gpu.mig for gpu in gpus):
        machine = _check_links(machine, logs)
    passed = f"{counted(len(machine.usable), 'GPU')} passed"
    say("health", passed, f"driver {machine.driver}; checked in {duration(time.monotonic() - start)}")
    return machine


def nccl_env(machine: Machine) -> dict[str, str]:
    """Return the variables that keep NCCL off the transports that do not work on this machine."""
    # NCCL fails as it starts where an NVSwitch's multicast is broken, and no transfer of ours gains from NVLS.
    variables = {"NCCL_NVLS_ENABLE": os.environ.get("NCCL_NVLS_ENABLE", "0")}
    if not machine.peer_to_peer:
        variables["NCCL_P2P_DISABLE"] = "1"
    if not machine.has_shm_for_nccl:
        variables["NCCL_SHM_DISABLE"] = "1"
    return variables


def _check_driver(driver: str | None) -> None:
    cuda = _cuda_major()
    min_version = MIN_DRIVER_VERSIONS.get(cuda, 0)
    if driver and int(driver.split(".")[0]) < min_version:
        raise UnfitHostError(
            f"This host has driver {driver}, and CUDA {cuda} needs {min_version} or newer. Use another host."
        )


def _cuda_major() -> str:
    names = "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"
    return next((package.version.split(".")[0] for name in names for package in distributions(name=name)), "")


def _check_links(machine: Machine, logs: Path) -> Machine:
    gpus = machine.usable
    if was_sold_with_nvlink() and not machine.nvlinks:
        raise UnfitHostError("This host was priced with NVLink, and its driver reports none. Use another host.")
    if was_sold_with_nvlink() and has_nvswitch(machine.gpus[gpus[0]].name) and not machine.linked(gpus):
        raise UnfitHostError("This host was priced with NVLink, and some of its GPUs have lost it. Use another host.")
    fault = _run_selftest("copy", machine, gpus, logs) or _run_selftest("exchange", machine, gpus, logs)
    if fault is None:
        return machine
    if was_sold_with_nvlink() or (machine.rented_from and machine.linked(gpus)):
        raise UnfitHostError(f"This host's NVLink, which is part of its price, is broken: {fault}. Use another host.")
    machine = machine.model_copy(update={"peer_to_peer": False})
    if second_fault := _run_selftest("exchange", machine, gpus, logs):
        raise UnfitHostError(f"The GPUs cannot exchange data, even through the host: {second_fault}. Use another host.")
    say("health", "peer-to-peer is off", f"{fault}; through the host it works")
    return machine


def _run_selftest(check: str, machine: Machine, gpus: Gpus, logs: Path) -> str | None:
    """Run one check in a child process, and return the fault that it found, if any."""
    command = [*SELFTEST_COMMAND, check, *(f"cuda:{index}" for index in range(len(gpus)))]
    variables = machine.visible_devices_env(gpus) | nccl_env(machine) | SELFTEST_ENV
    with Child(command, logs / f"{check}-{gpus[0]}.log", variables) as child:
        deadline = time.monotonic() + IMPORT_TIMEOUT_SECONDS
        while child.exit_code is None:
            if STARTED in child.log_tail():
                deadline = min(deadline, time.monotonic() + TIMEOUT_SECONDS[check])
            if time.monotonic() > deadline:
                return f"the {check} check hung"
            time.sleep(0.05)
        if child.exit_code == 0:
            return None
        return child.log_tail(1) if child.exit_code == 1 else f"the {check} check {describe_exit(child.exit_code)}"
