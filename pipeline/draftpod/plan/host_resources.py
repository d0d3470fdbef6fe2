"""Divides the container's RAM, CPUs and pids among the processes."""

from dataclasses import dataclass

from draftpod.console import counted, gibibytes
from draftpod.errors import UserError
from draftpod.machine.hardware import GIB, Machine
from draftpod.plan.reason import Reasons, set_by
from draftpod.settings import Frozen, HostSettings

RAM_PER_WORKER = GIB // 2
# Anything that is only faster stays within this fraction of RAM: the sizes are estimates, and files need page cache.
SOFT_RAM_FRACTION = 0.85
MAX_WORKERS = 32
MAX_THREADS = 16
# Each process has threads for CUDA, NCCL and gloo however it is set, and a pool each for OpenMP, BLAS and tokenizers.
FIXED_PIDS = 24
THREAD_POOLS = 3
PIDS_PER_WORKER = 4
UNLIMITED_PIDS = 2**22  # the kernel's own maximum


@dataclass(frozen=True)
class ResourceDemand:
    """What a stage's processes need from the host."""

    processes: int
    resident_bytes: int
    """Of all processes together, while they work."""
    loading_bytes: int
    """What one takes on top of that while it loads weights."""
    loaders: int
    """How many could load at once."""
    worker_bytes: int = RAM_PER_WORKER
    """What one kernel compiler takes."""
    saving_bytes: int = 0
    """What saving a checkpoint takes. The compilers are idle by then."""

    def ram_bytes(self, workers: int = 1, loaders: int = 1) -> int:
        """Return the peak with this many kernel compilers and loaders."""
        return self.resident_bytes + loaders * self.loading_bytes + max(workers * self.worker_bytes, self.saving_bytes)


class HostResources(Frozen):
    """What a stage's processes are given."""

    threads: int
    """For each process."""
    workers: int
    """Kernel compilers, over all processes."""
    loaders: int
    ram_bytes: int

    def variables(self, processes: int) -> dict[str, str]:
        """Return the variables that size the thread pools. Libraries would count the host's cores, not ours."""
        pools = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), str(self.threads))
        compilers = str(max(1, self.workers // processes))
        return pools | {"TORCHINDUCTOR_COMPILE_THREADS": compilers, "MAX_JOBS": compilers}


def fits(machine: Machine, demand: ResourceDemand) -> bool:
    """Return whether the container has the RAM and the pids to run these processes at all."""
    return demand.ram_bytes() <= machine.free_ram_bytes and _spare_pids(machine, demand) >= PIDS_PER_WORKER


def fits_easily(machine: Machine, demand: ResourceDemand) -> bool:
    """Return whether these processes leave some of the RAM to spare."""
    return demand.ram_bytes() <= SOFT_RAM_FRACTION * machine.free_ram_bytes


def refuse_host(machine: Machine, demand: ResourceDemand) -> UserError:
    """Return the error for processes that do not fit the container."""
    processes = "1 process" if demand.processes == 1 else f"{demand.processes} processes"
    if demand.ram_bytes() > machine.free_ram_bytes:
        needed = gibibytes(demand.ram_bytes())
        free = gibibytes(machine.free_ram_bytes)
        return UserError(f"It would take {needed} of RAM to run {processes}, and {free} is free. Use a pod with more.")
    return UserError(f"It would take more than this container's {machine.pids} pids to run {processes}.")


def plan_host_resources(
    machine: Machine, demand: ResourceDemand, settings: HostSettings, reasons: Reasons, oom_count: int = 0
) -> HostResources:
    """Choose the numbers of kernel compilers, loaders and threads.

    Compilers and loaders are halved for each of `oom_count` times that the container ran out of memory.
    """
    if not fits(machine, demand):
        raise refuse_host(machine, demand)

    soft_limit = int(SOFT_RAM_FRACTION * machine.free_ram_bytes)
    spare_pids = _spare_pids(machine, demand)
    # Workers may take half of what is spare, and loaders and threads the rest.
    max_workers = min((soft_limit - demand.ram_bytes()) // 2 // demand.worker_bytes, spare_pids // 2 // PIDS_PER_WORKER)
    workers = settings.workers or max(1, min(MAX_WORKERS, machine.cpus, max_workers))
    max_loaders = 1 + max(0, soft_limit - demand.ram_bytes(workers)) // max(1, demand.loading_bytes)
    loaders = min(demand.loaders, settings.loaders or max_loaders)
    spare_pids -= workers * PIDS_PER_WORKER
    if demand.ram_bytes(workers, loaders) > machine.free_ram_bytes or spare_pids < 0:
        limit = f"{machine.pids} pids" if spare_pids < 0 else f"{gibibytes(machine.free_ram_bytes)} of free RAM"
        raise UserError(f"{counted(workers, 'worker')} and {counted(loaders, 'loader')} do not fit {limit}. Set fewer.")
    max_threads = 1 + spare_pids // THREAD_POOLS // demand.processes
    threads = max(1, min(MAX_THREADS, machine.cpus // demand.processes, max_threads))
    workers = max(1, workers >> oom_count)
    loaders = max(1, loaders >> oom_count)
    set_by_user = [set_by(name) for name in ("workers", "loaders") if getattr(settings, name)]
    why = [f"{gibibytes(demand.ram_bytes(workers, loaders))} of {gibibytes(machine.free_ram_bytes)} RAM", *set_by_user]
    choice = f"{counted(workers, 'worker')}, {counted(loaders, 'loader')}, {counted(threads, 'thread')}"
    reasons.add("host", choice, "the container ran out of memory" if oom_count else "; ".join(why))
    return HostResources(
        threads=threads, workers=workers, loaders=loaders, ram_bytes=demand.ram_bytes(workers, loaders)
    )


def _spare_pids(machine: Machine, demand: ResourceDemand) -> int:
    """Return the pids left with one thread in each pool, counting draftpod itself and its helpers as two processes."""
    return (machine.pids or UNLIMITED_PIDS) - (demand.processes + 2) * (FIXED_PIDS + THREAD_POOLS)
