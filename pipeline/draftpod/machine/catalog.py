"""Cards by name, for machines that are not here and for first guesses at speed. What fits is never judged by name."""

import re
from dataclasses import dataclass
from itertools import combinations

from draftpod.errors import UserError
from draftpod.machine.hardware import GIB, Gpu, Machine

DRIVER_BYTES = 600 * 2**20  # what an idle card does not have free
RAM_PER_GPU = 128 * GIB
CPUS_PER_GPU = 16


@dataclass(frozen=True)
class Card:
    """One model of GPU, by its published specs."""

    mebibytes: int
    capability: tuple[int, int]
    teraflops: int
    """Dense, in bf16."""
    gigabytes_per_second: int
    nvswitch: bool


CARDS = {
    "B200": Card(183_359, (10, 0), 2250, 8000, True),
    "B300": Card(275_040, (10, 3), 2250, 8000, True),
    "H200": Card(143_771, (9, 0), 989, 4800, True),
    "H100": Card(81_559, (9, 0), 989, 3350, True),
    "A100": Card(81_920, (8, 0), 312, 2039, True),
    "A40": Card(46_068, (8, 6), 150, 696, False),
    "RTX-PRO-6000": Card(97_887, (12, 0), 504, 1792, False),
    "RTX-5090": Card(32_607, (12, 0), 210, 1792, False),
    "RTX-4090": Card(24_564, (8, 9), 165, 1008, False),
    "RTX-3090": Card(24_576, (8, 6), 71, 936, False),
    "L40S": Card(46_068, (8, 9), 362, 864, False),
    "L40": Card(46_068, (8, 9), 181, 864, False),
    "L4": Card(23_034, (8, 9), 121, 300, False),
    "RTX-PRO-5000": Card(48_935, (12, 0), 258, 1344, False),
    "RTX-6000-ADA": Card(49_140, (8, 9), 364, 960, False),
    "RTX-5000-ADA": Card(32_760, (8, 9), 261, 576, False),
    "RTX-A6000": Card(49_140, (8, 6), 155, 768, False),
    "RTX-A5000": Card(24_564, (8, 6), 111, 768, False),
}


def matches_card(full_name: str, name: str) -> bool:
    """Return whether "GeForce RTX 4090" is an "RTX-4090". An "RTX A4000" is not an "A40"."""
    return f" {_words(name)} " in f" {_words(full_name)} "


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", name.lower().replace("0ada", "0 ada")))  # Vast writes "6000Ada"


def card_name(full_name: str) -> str | None:
    """Return the catalog's name for a card, if it has one."""
    return next((name for name in CARDS if matches_card(full_name, name)), None)


def has_nvswitch(full_name: str) -> bool:
    """Return whether NVLink joins all such cards in a host. The PCIe and NVL forms have at most bridges."""
    card = CARDS.get(card_name(full_name) or "")
    return bool(card and card.nvswitch) and not any(matches_card(full_name, form) for form in ("PCIe", "NVL"))


def find_card(gpu: Gpu) -> Card | None:
    return CARDS.get(card_name(gpu.name) or "")


def cards_with(free_bytes: float) -> list[str]:
    """List the cards that have this much memory free when idle, the smallest first."""
    large_enough = [name for name, card in CARDS.items() if card.mebibytes * 2**20 - DRIVER_BYTES >= free_bytes]
    return sorted(large_enough, key=lambda name: CARDS[name].mebibytes)


def hypothetical_machine(gpus: str, ram_gibibytes: float | None = None, nvlink: bool | None = None) -> Machine:
    """Build a machine from text such as "7xB200". The rest is what such a pod usually has."""
    match = re.fullmatch(r"(?:([1-9]\d?) ?X ?)?(.+)", gpus.strip().upper())
    name = match[2].replace(" ", "-") if match else ""
    if not match or name not in CARDS:
        raise UserError(f"--gpus takes a count and a card, such as 7xB200, not {gpus}. The cards: {', '.join(CARDS)}.")
    count = int(match[1] or 1)
    card = CARDS[name]
    gpu = idle_gpu(name, card.mebibytes * 2**20, card.capability)
    return build_machine(gpu, count, card.nvswitch if nvlink is None else nvlink, ram_gibibytes)


def idle_gpu(name: str, total_bytes: int, capability: tuple[int, int]) -> Gpu:
    free_bytes = total_bytes - DRIVER_BYTES
    return Gpu(name=name, device_id="0", total_bytes=total_bytes, free_bytes=free_bytes, capability=capability)


def build_machine(gpu: Gpu, count: int, nvlink: bool, ram_gibibytes: float | None, cpus: int | None = None) -> Machine:
    """Build an idle machine with `count` like GPUs."""
    ram = int(ram_gibibytes * GIB) if ram_gibibytes else count * RAM_PER_GPU
    return Machine(
        gpus=tuple(gpu.model_copy(update={"device_id": str(index)}) for index in range(count)),
        nvlinks=tuple(combinations(range(count), 2)) if nvlink else (),
        cpus=cpus or count * CPUS_PER_GPU,
        ram_bytes=ram,
        free_ram_bytes=ram,
        shm_bytes=ram // 2,
        has_sglang=True,
    )
