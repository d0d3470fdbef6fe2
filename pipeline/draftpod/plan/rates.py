"""Estimates training's speed from a card's specs, for use until something has been measured."""

from draftpod.console import duration
from draftpod.machine.catalog import Card, find_card
from draftpod.machine.hardware import Gpu, Gpus, Machine
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.shape import activation_precision
from draftpod.plan.memory import Footprint
from draftpod.plan.reason import Reasons
from draftpod.plan.workload import TYPICAL_ROW, Workload
from draftpod.settings import Frozen, Precision

# What training reaches on an H200. The figure for fp32 is only the ratio of the cards' peaks.
BF16_PEAK_UTILIZATION: dict[Precision, float] = {"fp8": 0.9, "bf16": 0.57, "fp16": 0.57, "fp32": 0.05}
MEASURED_HIDDEN_SIZE = 5120  # of the model that reaches them
HIDDEN_SIZE_OVERHEAD = 1200  # the work around a matmul takes as long as this many more of its channels
SPARSE_LAYER_LAUNCH_SECONDS = 3.5e-3  # in which the host queues the kernels of one layer with experts
DEQUANTIZING_BYTES_PER_WEIGHT = 3  # its code is read, and its value written
DFLASH2_EFFICIENCY = 0.9  # its convolutions and selector work outside the matmuls counted here
SHORTLIST_EFFICIENCY = 0.94  # the work that a slot has outside the matmuls stays, while most of the head's go
MUON_MATMULS = 11  # of a matrix by a square of its shorter side: two in each of five iterations, and smaller ones
TUNED_SLOTS = 32768  # in a chunk of the tuned path, where memory allows
CHUNK_OVERHEAD_SLOTS = 700  # each chunk casts the weights and adds a gradient, which takes as long as these
UNKNOWN_CARD = Card(mebibytes=1, capability=(0, 0), teraflops=100, gigabytes_per_second=600, nvswitch=False)
# Bytes a second for each GPU in an all-reduce.
NVLINK = 300e9
PCIE = 15e9
THROUGH_SHM = 6e9
THROUGH_SOCKETS = 1.5e9
NETWORK = 10e9


class Rates(Frozen):
    """Row tokens a second, for a GPU that does nothing else and has room for chunks of TUNED_SLOTS."""

    target: float
    drafter: float


def chunk_efficiency(slots: int) -> float:
    """Return the drafter's speed in chunks of this size, relative to that in chunks of TUNED_SLOTS."""
    return (1 + CHUNK_OVERHEAD_SLOTS / TUNED_SLOTS) / (1 + CHUNK_OVERHEAD_SLOTS / slots)


def flops_per_token(work: Workload) -> tuple[float, float]:
    """Count the FLOPs for one row token in the target's matmuls, and in the drafter's, forward and backward."""
    target = work.target
    drafter = work.drafter
    head = work.logits_per_slot * target.hidden_size
    context_projection = len(drafter.target_layer_ids) * drafter.hidden_size**2
    context_keys_and_values = 2 * drafter.layers * drafter.kv_heads * drafter.head_dim * drafter.hidden_size
    slot_parameters = drafter.parameters - drafter.codebook_parameters - context_projection
    # The head is frozen, so it has no weight gradient, and the anchor's slot predicts nothing.
    block_flops = 6 * slot_parameters * drafter.block_size + 4 * head * (drafter.block_size - 1)
    drafter_flops = 6 * (context_projection + context_keys_and_values) + block_flops * work.mean_anchors / work.mean_row
    if work.has_soft_labels:
        drafter_flops += 2 * target.vocab_size * target.hidden_size
    target_parameters = target.active_parameters(work.target_layer_ids[-1] + 1) - target.embedding_parameters
    return 2 * target_parameters, drafter_flops


def estimate_training_rates(gpu: Gpu, footprint: Footprint) -> Rates:
    """Estimate one GPU's rates from its peak FLOPs, at the utilization that an H200 measures."""
    work = footprint.work
    precision = footprint.precision
    pack_tokens = footprint.pack_tokens
    card, share = card_and_share(gpu)
    peak = card.teraflops * 1e12 * share * _width_efficiency(work.target.hidden_size)
    matmul_rate = peak * BF16_PEAK_UTILIZATION[precision]
    full_width_rate = peak * BF16_PEAK_UTILIZATION[activation_precision(precision)]
    target_flops, drafter_flops = flops_per_token(work)
    expert_flops = 2 * work.target.active_expert_parameters(work.target_layer_ids[-1] + 1)
    full_width_flops = expert_flops + _long_row_attention_flops(work)  # neither ever runs in fp8
    target_seconds = (target_flops - expert_flops) / matmul_rate + full_width_flops / full_width_rate
    if footprint.fp8_weights or work.target.quantized:
        target_seconds += _dequantizing_bytes(work) / pack_tokens / (card.gigabytes_per_second * 1e9 * share)
    target_seconds = max(target_seconds, _launch_seconds(work) / pack_tokens)
    efficiency = DFLASH2_EFFICIENCY if work.drafter.convolution else 1
    if work.uses_shortlist:
        efficiency *= SHORTLIST_EFFICIENCY
    return Rates(target=1 / target_seconds, drafter=efficiency * matmul_rate / drafter_flops)


def muon_seconds(gpu: Gpu, drafter: DrafterShape) -> float:
    """Estimate one GPU's time to orthogonalize all of a step's updates. It weighs on a step of few rows."""
    card, share = card_and_share(gpu)
    flops = MUON_MATMULS * 2 * drafter.matrix_parameters * drafter.hidden_size
    return flops / (card.teraflops * 1e12 * share * BF16_PEAK_UTILIZATION["bf16"])


def _width_efficiency(hidden_size: int) -> float:
    """Return the share of the measured utilization that a narrower model keeps."""
    return min(1, (1 + HIDDEN_SIZE_OVERHEAD / MEASURED_HIDDEN_SIZE) / (1 + HIDDEN_SIZE_OVERHEAD / hidden_size))


def _dequantizing_bytes(work: Workload) -> float:
    """Count the memory traffic of dequantizing every expert for one pack, though a token is routed to few."""
    if not work.target.experts:
        return 0
    return DEQUANTIZING_BYTES_PER_WEIGHT * work.target.expert_parameters(work.target_layer_ids[-1] + 1)


def _launch_seconds(work: Workload) -> float:
    """Estimate the host's time to queue one pack's layers with experts, whose short kernels leave the GPU waiting."""
    experts = work.target.experts
    layers = sum(layer <= work.target_layer_ids[-1] for layer in experts.layers) if experts else 0
    return layers * SPARSE_LAYER_LAUNCH_SECONDS


def _long_row_attention_flops(work: Workload) -> float:
    """Count the target's attention FLOPs for one token, beyond those in the rows that were measured."""
    target = work.target
    attention_layers = target.layers - (len(target.delta_net.layers) if target.delta_net else 0)
    extra_keys = max(0, work.mean_row - TYPICAL_ROW) / 2  # causal: a token sees half of its row
    return 4 * attention_layers * target.heads * target.head_dim * extra_keys


def link_bytes_per_second(machine: Machine, gpus: Gpus) -> float:
    """Return the speed of the slowest link in an all-reduce over these GPUs."""
    if machine.linked(gpus):
        return NVLINK
    if machine.peer_to_peer:
        return PCIE
    return THROUGH_SHM if machine.has_shm_for_nccl else THROUGH_SOCKETS


def gradient_seconds(machine: Machine, drafters: Gpus, nodes: int, parameters: int, precision: Precision) -> float:
    """Estimate the exchange of gradients and weights, as a ring all-reduce that goes as fast as its slowest link."""
    value_bytes = 2 if activation_precision(precision) == "bf16" else 4
    link = link_bytes_per_second(machine, drafters)
    count = len(drafters) * nodes
    if nodes > 1:
        link = min(link, NETWORK)
    return 2 * (count - 1) / count * value_bytes * parameters / link


def add_forecast(reasons: Reasons, rate: float, basis: str, tokens: float, price: float | None) -> float:
    """Add the rate, the time and the cost to a plan's reasons, and return the seconds."""
    seconds = tokens / rate
    reasons.add("rate", f"{rate:,.0f} tok/s {basis}", f"{time_and_cost(seconds, price)} for {tokens:,.0f} tokens")
    return seconds


def time_and_cost(seconds: float, price: float | None) -> str:
    """Describe a duration, with its cost if the price for an hour is known."""
    if not price:
        return duration(seconds)
    dollars = seconds / 3600 * price
    decimals = 0 if dollars >= 10 else 2
    return f"{duration(seconds)} and ${dollars:,.{decimals}f}"


def card_and_share(gpu: Gpu) -> tuple[Card, float]:
    """Return the GPU's card, and the share of it that a MIG slice has."""
    card = find_card(gpu)
    if card and gpu.mig:
        return card, gpu.total_bytes / (card.mebibytes * 2**20)
    return card or UNKNOWN_CARD, 1.0
