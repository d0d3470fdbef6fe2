"""Estimates the memory that a training process takes, on its GPU and in RAM."""

import math
from dataclasses import dataclass

from draftpod.machine.hardware import GIB
from draftpod.model.target.families import LAYERS_LOADED_AT_ONCE, SINK_QUERIES_AT_ONCE
from draftpod.model.target.shape import BYTES_PER_VALUE, activation_precision
from draftpod.plan.workload import Workload
from draftpod.settings import Precision

CUDA_BYTES = 3 * GIB // 2  # the context, kernels and NCCL's buffers
# Of the 27B's logits, a GPU's chunk is 4,096 rows and 2 GB. A CPU does best with one that fits its cache.
LOGITS_AT_ONCE = {"cuda": 2**30, "cpu": 2**23}
# On a GPU, a process that has compiled holds up to 1.8 GiB, and its idle pool of compilers 0.4.
PROCESS_RAM = {"cuda": 2 * GIB, "cpu": GIB // 2}
COMPILER_RAM = GIB // 4  # one of Inductor's workers, with its ptxas
LAYERS_PER_BF16_LAYER = 10
FP8_SCALES_OVERHEAD = 1 + 4 / 128  # in memory, each row of a block has its own fp32 scale
DEQUANTIZING_BYTES = {"cuda": GIB, "cpu": 0}  # the fp32 copies of one piece; PROCESS_RAM covers a small model's


def max_bf16_layers(layers: int) -> int:
    """Return how many of these layers the parity check may keep in bf16 when the others go to fp8."""
    return math.ceil(layers / LAYERS_PER_BF16_LAYER)


@dataclass(frozen=True)
class Footprint:
    """The memory that training takes with packs and chunks of these sizes."""

    work: Workload
    precision: Precision
    device: str
    pack_tokens: int
    chunk_anchors: int
    uses_muon: bool
    fp8_weights: bool = False
    """Whether each layer of an unquantized target is rounded to fp8 as it is loaded."""

    def device_bytes(self, target: bool, drafter: bool, drafters: int = 1, layers: range | None = None) -> int:
        """Return the peak of a process that runs the target, or these layers of it, the drafter, or both.

        The two take turns, so only the larger of their activations counts.
        """
        shape = self.work.target
        embedding = self._value_bytes * shape.embedding_parameters
        during_parity_check = embedding
        weights = embedding
        activations = 0
        if not shape.capabilities.loads_by_layer:  # even to take its embedding and its head
            layers = range(shape.layers)
            during_parity_check += 0 if target else self._loaded_bytes(layers)
        if target:
            layers = layers or range(self.work.target_layer_ids[-1] + 1)
            # The target is checked as it was loaded. That is before the drafter is allocated.
            both_paths = self._target_activations() + self._plain_path_activations()
            during_parity_check += self._loaded_bytes(layers) + max(both_paths, self._loading_bytes())
            weights += self._running_bytes(layers)
            is_tuned = shape.capabilities.has_tuned_path and not self.work.evaluates_only
            activations = self._target_activations() if is_tuned else both_paths
        if drafter:
            weights += self._drafter_state(drafters) + self._fp8_heads() + self._scaled_embedding()
            if drafters > 1:  # the new weights arrive in a buffer while the target works on the next pack
                activations += 2 * self.work.drafter.parameters
            activations = max(activations, self._drafter_activations())
        packs_in_transit = 1 if target and drafter else 3
        if target and layers and layers.start:  # it receives states as well
            packs_in_transit += 2
        runtime = CUDA_BYTES if self.device == "cuda" else 0
        return max(during_parity_check, weights + activations) + packs_in_transit * self.state_bytes + runtime

    def ram_bytes(self, target: bool, drafter: bool, buffer_depth: int) -> int:
        """Return the RAM that such a process holds while it works."""
        total = PROCESS_RAM[self.device]
        if not drafter:  # the ring through which it hands states over
            total += (buffer_depth + 1) * self.state_bytes
        if self.device == "cpu":
            total += self.device_bytes(target, drafter)
        return total

    @property
    def state_bytes(self) -> int:
        """The size of one pack's hidden states."""
        return self.pack_tokens * len(self.work.target_layer_ids) * self.work.target.hidden_size * self._value_bytes

    @property
    def saving_ram(self) -> int:
        """The RAM that saving takes. One fp32 file of a checkpoint passes through it at a time."""
        return 4 * self.work.drafter.parameters

    @property
    def _value_bytes(self) -> int:
        return BYTES_PER_VALUE[activation_precision(self.precision)]

    @property
    def _is_quantized(self) -> bool:
        return self.work.target.quantized or self.fp8_weights

    def _loaded_bytes(self, layers: range) -> int:
        """Return the bytes of these layers once they are loaded."""
        target = self.work.target
        stored = target.layer_bytes(layers, "fp8" if self.fp8_weights else activation_precision(self.precision))
        if target.quantization and "fp8" in target.quantization.formats:
            return int(stored * FP8_SCALES_OVERHEAD)
        return stored

    def _running_bytes(self, layers: range) -> int:
        """Return the bytes of these layers in training.

        Quantized weights and experts stay as they were loaded, and so may a few layers that fp8 would harm.
        """
        target = self.work.target
        loaded = self._loaded_bytes(layers)
        if self._is_quantized or self.precision != "fp8":
            return loaded
        expert_layers = sum(layer in layers for layer in target.experts.layers) if target.experts else 0
        saved_by_fp8 = target.layer_bytes(layers, "fp8") - expert_layers * self._expert_parameters
        fp8_layers = len(layers) - max_bf16_layers(len(layers))
        return loaded - saved_by_fp8 * fp8_layers // len(layers)

    def _loading_bytes(self) -> int:
        """Return what is held beside the finished layers while others are rounded, or their experts stacked."""
        target = self.work.target
        if not self.fp8_weights and not target.experts:
            return 0
        return LAYERS_LOADED_AT_ONCE * 3 * target.layer_bytes(range(1), activation_precision(self.precision)) // 2

    @property
    def _expert_parameters(self) -> int:
        """The weights of one layer's routed experts."""
        experts = self.work.target.experts
        return 3 * self.work.target.hidden_size * experts.intermediate_size * experts.count if experts else 0

    def _scaled_embedding(self) -> int:
        target = self.work.target
        if not target.capabilities.scales_embedding:
            return 0
        return self._value_bytes * target.vocab_size * target.hidden_size

    def _fp8_heads(self) -> int:
        """Return the bytes of the head's two fp8 copies, one for each direction."""
        return 2 * self.work.target.vocab_size * self.work.target.hidden_size if self.precision == "fp8" else 0

    def _drafter_state(self, drafters: int) -> int:
        """Return the bytes of the fp32 master weights and their gradient, with the larger of two more things.

        Those are this process's shard of the optimizer's moments, and the parity check's bf16 gradient.
        """
        shape = self.work.drafter
        if self.work.evaluates_only:
            return 4 * shape.parameters
        moments = 2 * shape.parameters
        if self.uses_muon:  # it keeps one moment for each matrix, where AdamW keeps two
            moments -= shape.matrix_parameters
        return 8 * shape.parameters + max(2 * shape.parameters, 4 * moments // drafters)

    def _target_activations(self) -> int:
        """Return the bytes of one layer's activations for a pack, and of the states that are being gathered."""
        shape = self.work.target
        mlp_values = 3 * shape.intermediate_size
        largest_weights = shape.hidden_size * shape.intermediate_size
        if experts := shape.experts:  # each token is copied for each of its experts
            mlp_values = experts.per_token * (2 * shape.hidden_size + 3 * experts.intermediate_size)
            largest_weights = 2 * self._expert_parameters // 3
        values = self.pack_tokens * (mlp_values + 8 * shape.hidden_size)
        if self._is_quantized:  # dequantized for one matmul
            values += largest_weights
        return self._value_bytes * values + 2 * self.state_bytes

    def _plain_path_activations(self) -> int:
        """Return what transformers' own forward pass adds: each layer's state of a row, and a delta net in fp32."""
        shape = self.work.target
        per_token = self._value_bytes * shape.layers * shape.hidden_size
        if net := shape.delta_net:
            per_token += 4 * 16 * net.value_heads * net.value_dim
        row = self.work.longest_row
        if shape.has_sliding_window:  # its masks are written out
            per_token += 2 * (1 + self._value_bytes) * row
        if shape.capabilities.has_attention_sinks:  # and so are some queries' scores
            per_token += 4 * self._value_bytes * shape.heads * SINK_QUERIES_AT_ONCE
        dequantizing = 0
        if self._is_quantized:
            dequantizing = self._value_bytes * self._expert_parameters // 3 + DEQUANTIZING_BYTES[self.device]
        return row * per_token + dequantizing

    def _drafter_activations(self) -> int:
        """Return what the backward pass keeps of a chunk and its context, with the cast weights and some logits."""
        shape = self.work.drafter
        value_bytes = self._value_bytes
        query_size = shape.heads * shape.head_dim
        kv_size = shape.kv_heads * shape.head_dim
        saved_values = 2 * shape.hidden_size + 3 * shape.intermediate_size + 3 * query_size + 3 * kv_size
        if shape.convolution:  # the input of each of a layer's four
            saved_values += 4 * shape.hidden_size
        per_slot = shape.layers * (8 * shape.hidden_size + value_bytes * saved_values)
        per_context_token = value_bytes * (3 * shape.hidden_size + shape.layers * 7 * kv_size)
        slots = self.chunk_anchors * shape.block_size
        logits = min(LOGITS_AT_ONCE[self.device], slots * self.work.target.vocab_size)
        other_values = shape.parameters + 2 * logits
        if self.work.uses_shortlist:  # its rows of the head, and their two fp8 copies
            other_values += 2 * self.work.logits_per_slot * shape.hidden_size
        return slots * per_slot + self.pack_tokens * per_context_token + value_bytes * other_values
