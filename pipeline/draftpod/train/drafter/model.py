"""The DFlash and DFlash2 drafter, with the tensor names that SGLang and vLLM load.

Weights are the fp32 masters, and so is the residual stream. Matmuls run in `dtype`.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional

from draftpod.data.parts import stable_hash
from draftpod.model.drafter_shape import ConvolutionShape, DrafterShape, SelectorShape
from draftpod.train.ops.fp8 import trained_linear
from draftpod.train.ops.rope import apply_rope

INIT_STD = 0.02


class Linear(nn.Module):
    """A weight with no bias, which `project` applies."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))


def project(hidden: Tensor, *linears: Linear, in_fp8: bool = False) -> Sequence[Tensor]:
    """Applies each layer to `hidden`, in its dtype or in fp8, where the layers share one cast and one matmul."""
    if not in_fp8:
        return [functional.linear(hidden, linear.weight.to(hidden.dtype)) for linear in linears]
    joined = trained_linear(hidden, torch.cat([linear.weight for linear in linears]))
    return joined.split_with_sizes([len(linear.weight) for linear in linears], dim=1)


class RMSNorm(nn.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.float()
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Module):
    """The projections around attention. The attention itself is in attention.py."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = Linear(shape.hidden_size, shape.heads * shape.head_dim)
        self.k_proj = Linear(shape.hidden_size, shape.kv_heads * shape.head_dim)
        self.v_proj = Linear(shape.hidden_size, shape.kv_heads * shape.head_dim)
        self.o_proj = Linear(shape.heads * shape.head_dim, shape.hidden_size)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_epsilon)
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_epsilon)

    def slot_qkv(self, hidden: Tensor, cos: Tensor, sin: Tensor, in_fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = map(self._heads, project(hidden, self.q_proj, self.k_proj, self.v_proj, in_fp8=in_fp8))
        query = apply_rope(self.q_norm(query), cos, sin)
        key = apply_rope(self.k_norm(key), cos, sin)
        return query.to(value.dtype), key.to(value.dtype), value.contiguous()

    def context_kv(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        key, value = map(self._heads, project(hidden, self.k_proj, self.v_proj))
        return apply_rope(self.k_norm(key), cos, sin).to(value.dtype), value

    def _heads(self, hidden: Tensor) -> Tensor:
        return hidden.reshape(hidden.shape[0], hidden.shape[1] // self.head_dim, self.head_dim)


class Mlp(nn.Module):
    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.hidden_size, shape.intermediate_size)
        self.up_proj = Linear(shape.hidden_size, shape.intermediate_size)
        self.down_proj = Linear(shape.intermediate_size, shape.hidden_size)

    def forward(self, hidden: Tensor, in_fp8: bool) -> Tensor:
        gate, up = project(hidden, self.gate_proj, self.up_proj, in_fp8=in_fp8)
        return project(functional.silu(gate) * up, self.down_proj, in_fp8=in_fp8)[0]


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on the way into a sublayer and again on the way out."""

    def __init__(self, shape: DrafterShape, config: ConvolutionShape) -> None:
        super().__init__()
        self.block_size = shape.block_size
        self.kernel_size = config.kernel_size
        self.group = config.group
        self.base_kernel = nn.Parameter(torch.empty(2, config.kernel_size, shape.hidden_size))
        self.kernel_projection = Linear(shape.hidden_size, 2 * config.kernel_size * shape.hidden_size // config.group)

    def initialize(self) -> None:
        """Starts it as the identity."""
        self.base_kernel.data.zero_()[:, 0] = 1
        self.kernel_projection.weight.data.zero_()

    def prepare(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Convolves the sublayer's input. Also returns the kernel for `finish`, which depends on that input too."""
        kernels = project(hidden, self.kernel_projection)[0]
        input_kernel, output_kernel = kernels.unflatten(1, (2, self.kernel_size, -1)).unbind(1)
        return self._convolve(hidden, self.base_kernel[0], input_kernel).to(hidden.dtype), output_kernel.contiguous()

    def finish(self, hidden: Tensor, output_kernel: Tensor) -> Tensor:
        """Convolves the sublayer's output."""
        return self._convolve(hidden, self.base_kernel[1], output_kernel)

    def _convolve(self, hidden: Tensor, base: Tensor, dynamic_kernel: Tensor) -> Tensor:
        hidden = hidden.unflatten(1, (-1, self.group))
        base = base.unflatten(1, (-1, self.group))
        offsets = torch.arange(len(hidden), device=hidden.device)[:, None, None] % self.block_size
        total = (base[0] + dynamic_kernel[:, 0, :, None]) * hidden
        for back in range(1, self.kernel_size):
            earlier = torch.where(offsets >= back, functional.pad(hidden, (0, 0, 0, 0, back, -back)), 0)
            total = total + (base[back] + dynamic_kernel[:, back, :, None]) * earlier
        return total.flatten(1)


class Layer(nn.Module):
    """A decoder layer in two halves, since the attention between them differs from backend to backend."""

    def __init__(self, shape: DrafterShape, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.self_attn = Attention(shape)
        self.mlp = Mlp(shape)
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.attention_conv = Convolution(shape, shape.convolution) if shape.convolution else None
        self.mlp_conv = Convolution(shape, shape.convolution) if shape.convolution else None

    def before_attention(
        self, residual: Tensor, cos: Tensor, sin: Tensor, in_fp8: bool
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor | None]:
        """Returns queries, keys and values, and the convolution kernel that the second half needs."""
        hidden = self.input_layernorm(residual).to(self.dtype)
        kernel = None
        if self.attention_conv:
            hidden, kernel = self.attention_conv.prepare(hidden)
        return self.self_attn.slot_qkv(hidden, cos, sin, in_fp8), kernel

    def after_attention(self, residual: Tensor, attended: Tensor, kernel: Tensor | None, in_fp8: bool) -> Tensor:
        update = project(attended, self.self_attn.o_proj, in_fp8=in_fp8)[0]
        if self.attention_conv and kernel is not None:
            update = self.attention_conv.finish(update, kernel)
        residual = residual + update
        hidden = self.post_attention_layernorm(residual).to(self.dtype)
        if self.mlp_conv:
            hidden, kernel = self.mlp_conv.prepare(hidden)
            update = self.mlp_conv.finish(self.mlp(hidden, in_fp8), kernel)
        else:
            update = self.mlp(hidden, in_fp8)
        return residual + update


class Selector(nn.Module):
    """Scores each of a slot's likeliest tokens by how well it follows the token chosen before it."""

    def __init__(self, shape: DrafterShape, config: SelectorShape) -> None:
        super().__init__()
        self.top_k = config.candidates
        self.predecessor_codebook = nn.Parameter(torch.empty(shape.vocab_size, config.rank))
        self.successor_codebook = nn.Parameter(torch.empty(shape.vocab_size, config.rank))
        self.hidden_projection = Linear(shape.hidden_size, config.rank)

    def initialize(self, embedding: Tensor, head: Tensor, rng: torch.Generator) -> None:
        """Starts each codebook as a random projection of one of the target's tables, which know what is alike."""
        rank = len(self.hidden_projection.weight)
        for codebook, table in (self.predecessor_codebook, embedding), (self.successor_codebook, head):
            sketch = torch.randn(table.shape[1], rank, generator=rng).to(table.device)
            sketched = torch.cat([piece.float() @ sketch for piece in table.split(8192)])
            codebook.data.copy_((sketched - sketched.mean(0)) / sketched.std(0))
        self.successor_codebook.data.mul_(rank**-0.5)
        self.hidden_projection.weight.data.zero_()  # so that it first picks what the head would

    def forward(self, hidden: Tensor, previous_tokens: Tensor, candidates: Tensor) -> Tensor:
        """Returns what to add to the logits of the [slots, candidates]."""
        predecessors = functional.embedding(previous_tokens, self.predecessor_codebook)
        query = predecessors * project(hidden, self.hidden_projection)[0]
        return (query[:, None] * functional.embedding(candidates, self.successor_codebook)).sum(-1)


class Drafter(nn.Module):
    """The drafter's weights. forward_backward.py runs them."""

    def __init__(self, shape: DrafterShape, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        self.fc = Linear(len(shape.target_layer_ids) * shape.hidden_size, shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.layers = nn.ModuleList(Layer(shape, dtype) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.candidate_selector = Selector(shape, shape.selector) if shape.selector else None

    def initialize(self, seed: int, embedding: Tensor, head: Tensor) -> None:
        """Draws the first weights on the CPU, whose numbers are the same whatever GPU the run is on."""

        def rng(name: str) -> torch.Generator:
            return torch.Generator().manual_seed(stable_hash(f"{seed} {name}"))

        def draw(name: str, linear: Linear) -> None:
            drawn = torch.empty(linear.weight.shape).normal_(std=INIT_STD, generator=rng(f"{name}.weight"))
            linear.weight.data.copy_(drawn)

        linears = {name: module for name, module in self.named_modules() if isinstance(module, Linear)}
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            list(pool.map(draw, linears, linears.values()))
        for module in self.modules():
            if isinstance(module, Convolution):
                module.initialize()
        if self.candidate_selector:
            self.candidate_selector.initialize(embedding, head, rng("selector"))

    def rope(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns rope's cos and sin tables."""
        exponents = torch.arange(0, self.shape.head_dim, 2, device=positions.device) / self.shape.head_dim
        angles = (positions[:, None] * self.shape.rope_theta**-exponents).repeat(1, 2)
        return angles.cos(), angles.sin()

    def context(self, states: Tensor) -> Tensor:
        """Projects the tapped layers of `states` to what every layer computes its context's keys and values from."""
        normed: Tensor = self.hidden_norm(project(states[:, : self.fc.weight.shape[1]], self.fc)[0])
        return normed.to(self.dtype)

    def output(self, residual: Tensor) -> Tensor:
        """Returns what goes into the target's head."""
        normed: Tensor = self.norm(residual)
        return normed.to(self.dtype)
