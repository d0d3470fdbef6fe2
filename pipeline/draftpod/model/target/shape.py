"""The sizes of the target, worked out without torch and without fetching any weights."""

from bisect import bisect_left
from functools import lru_cache
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from draftpod.errors import InfeasibleJobError
from draftpod.model.files import ModelFiles
from draftpod.model.target.config import language_model_config
from draftpod.model.target.families import Capabilities, capabilities
from draftpod.model.target.quantization import Quantization
from draftpod.settings import Frozen, Precision

PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
DTYPE_NAMES = {precision: name for name, precision in PRECISIONS.items()}
BYTES_PER_VALUE: dict[Precision, int] = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
MAX_LAYERS = 1024
MLP_RATIO = 3  # of an MLP's width to the hidden size: about that of Qwen's dense models
EXPERTS = "mlp.experts"


def activation_precision(precision: Precision) -> Precision:
    """Return the precision of everything but the large matmuls."""
    return "bf16" if precision == "fp8" else precision


class DeltaNetShape(Frozen):
    """The gated delta net that stands in for attention in most layers of a hybrid model."""

    layers: tuple[int, ...]
    key_heads: PositiveInt
    value_heads: PositiveInt
    key_dim: PositiveInt
    value_dim: PositiveInt
    convolution_width: PositiveInt


class ExpertShape(Frozen):
    """The mixture of experts that stands in for the MLP in some or all layers."""

    layers: tuple[int, ...]
    count: PositiveInt
    per_token: PositiveInt
    intermediate_size: PositiveInt
    shared_intermediate_size: NonNegativeInt


class TargetShape(Frozen):
    """The sizes of the target's language model. A vision tower or an MTP head is not counted."""

    family: str
    layers: int = Field(ge=1, le=MAX_LAYERS)
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    context: PositiveInt
    tied_head: bool
    precision: Precision
    """The checkpoint's own. One that is quantized to fewer than 8 bits has that of its activations here."""
    quantization: Quantization | None
    delta_net: DeltaNetShape | None
    experts: ExpertShape | None
    has_sliding_window: bool = False
    checkpoint_bytes: PositiveInt | None = None
    """The size of the weight files, for a target that is quantized or whose family's layout is unknown."""

    @classmethod
    def from_model(cls, model: ModelFiles) -> Self:
        """Read a model's sizes. Refuses a model whose weights can be neither counted nor measured."""
        config = model.read_config()
        if config.get("is_encoder_decoder"):
            raise InfeasibleJobError(f"{model.name} is an encoder-decoder model. A drafter needs a causal LM.")
        try:
            shape = cls.from_config(language_model_config(config))
        except KeyError as error:
            raise InfeasibleJobError(
                f"{model.name} is not a model that draftpod knows: its config.json lacks {error}."
            ) from None
        except (AttributeError, TypeError, ZeroDivisionError, ValueError):
            raise InfeasibleJobError(
                f"The sizes in config.json of {model.name} are not positive whole numbers."
            ) from None
        if shape.capabilities.has_known_layout and not shape.quantization:
            return shape
        if checkpoint_bytes := model.checkpoint_bytes():
            return shape.model_copy(update={"checkpoint_bytes": checkpoint_bytes})
        if not shape.capabilities.has_known_layout:
            unknown = f"a {shape.family} model"
        elif shape.quantization and not shape.quantization.bits_per_weight:
            unknown = f"weights in {shape.quantization.name}"
        else:
            return shape
        raise InfeasibleJobError(
            f"The size of {model.name} is unknown: draftpod cannot work out that of {unknown} from config.json. "
            "Name the whole checkpoint, or a folder that also holds its model.safetensors.index.json."
        )

    @classmethod
    def from_config(cls, outer: dict[str, Any]) -> Self:
        """Read the contents of a config.json, in which a multimodal model has the sizes under `text_config`."""
        config = outer | outer.get("text_config", {})
        hidden_size = config["hidden_size"]
        heads = config["num_attention_heads"]
        precision = PRECISIONS.get(config.get("dtype") or config.get("torch_dtype") or "", "bf16")
        quantization = Quantization.of_model(config)
        if quantization and quantization.method == "fp8":
            precision = "fp8"
        experts = _read_experts(config)
        if capabilities(config["model_type"]).has_known_layout and not experts:
            intermediate_size = config["intermediate_size"]
        elif _expert_count(config) and not experts:  # any dense MLP is only a part of what a token goes through
            intermediate_size = MLP_RATIO * hidden_size
        else:  # there may be no dense MLP
            intermediate_size = config.get("intermediate_size") or MLP_RATIO * hidden_size
        return cls(
            family=config["model_type"],
            layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or hidden_size // heads,
            vocab_size=config["vocab_size"],
            context=config["max_position_embeddings"],
            tied_head=bool(config.get("tie_word_embeddings")),
            precision=precision,
            quantization=quantization,
            delta_net=_read_delta_net(config),
            experts=experts,
            has_sliding_window=bool(config.get("sliding_window")) and config.get("use_sliding_window", True),
        )

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.family)

    @property
    def quantized(self) -> bool:
        return self.quantization is not None

    @property
    def embedding_parameters(self) -> int:
        """The weights of the embedding and the head."""
        matrices = 1 if self.tied_head else 2
        return matrices * self.vocab_size * self.hidden_size

    def parameters(self, layers: int | None = None) -> int:
        """Count the weights of the embedding, the head and the first `layers` layers, with all of their experts."""
        layers = self.layers if layers is None else layers
        if self.checkpoint_bytes and not self.quantization:
            stored = self.checkpoint_bytes // BYTES_PER_VALUE[self.precision]
            return self.embedding_parameters + max(0, stored - self.embedding_parameters) * layers // self.layers
        return self.embedding_parameters + sum(self._module_parameters(layers).values())

    def active_parameters(self, layers: int | None = None) -> int:
        """Count the weights as `parameters` does, but with only the experts that one token is routed to."""
        total = self.parameters(layers)
        if not self.experts:
            return total
        layers = self.layers if layers is None else layers
        return total - self.expert_parameters(layers) + self.active_expert_parameters(layers)

    def expert_parameters(self, layers: int) -> int:
        """Count the weights of all routed experts in the first `layers` layers."""
        return self._module_parameters(layers)[EXPERTS]

    def active_expert_parameters(self, layers: int) -> int:
        """Count the weights of the experts that one token is routed to in the first `layers` layers."""
        if not self.experts:
            return 0
        return self.expert_parameters(layers) * self.experts.per_token // self.experts.count

    def weight_bytes(self, precision: Precision | None = None) -> int:
        """Return the bytes of the weights as served at this precision, by default the checkpoint's own.

        fp8 spares the embedding and the head. A quantized checkpoint is served as it is stored, at any precision.
        """
        precision = precision or self.precision
        full_width = BYTES_PER_VALUE[activation_precision(precision)]
        total = full_width * self.embedding_parameters
        if not self.quantization:
            return total + BYTES_PER_VALUE[precision] * (self.parameters() - self.embedding_parameters)
        if self.checkpoint_bytes:
            return self.checkpoint_bytes
        return total + _quantized_layer_bytes(self, full_width)

    def layer_bytes(self, layers: range, precision: Precision) -> int:
        """Return the bytes of these layers' weights at this precision, or as stored if they are quantized."""
        if not self.quantization:
            return BYTES_PER_VALUE[precision] * (self.parameters(layers.stop) - self.parameters(layers.start))
        all_layers = self.weight_bytes("bf16") - BYTES_PER_VALUE["bf16"] * self.embedding_parameters
        return max(0, all_layers) * len(layers) // self.layers

    def _module_parameters(self, layers: int) -> dict[str, int]:
        """Count the weights of each module, over the first `layers` layers. Norms and biases are too few to matter."""
        hidden_size = self.hidden_size
        counts = {}
        attention_layers = layers
        query_sized = 2  # the query and the output
        if net := self.delta_net:
            delta_layers = bisect_left(net.layers, layers)
            attention_layers -= delta_layers
            query_sized += 1  # a hybrid model's attention has an output gate
            inputs = 2 * net.key_heads * net.key_dim + net.value_heads * (2 * net.value_dim + 2)  # q, k, v, z, a, b
            counts["linear_attn"] = delta_layers * hidden_size * (inputs + net.value_heads * net.value_dim)
        attention = hidden_size * self.head_dim * (query_sized * self.heads + 2 * self.kv_heads)
        counts["self_attn"] = attention_layers * attention
        dense_layers = layers
        if experts := self.experts:
            sparse_layers = bisect_left(experts.layers, layers)
            dense_layers -= sparse_layers
            counts[EXPERTS] = sparse_layers * 3 * hidden_size * experts.intermediate_size * experts.count
            counts["mlp.shared_expert"] = sparse_layers * 3 * hidden_size * experts.shared_intermediate_size
            counts["mlp.router"] = sparse_layers * hidden_size * experts.count
        counts["mlp"] = dense_layers * 3 * hidden_size * self.intermediate_size
        return counts


@lru_cache
def _quantized_layer_bytes(target: TargetShape, full_width: int) -> int:
    """Count the bytes of all layers from the config, in which the excluded modules have `full_width` for a weight."""
    quantization = target.quantization
    assert quantization and quantization.bits_per_weight
    total = 0
    for layer in range(target.layers):
        earlier = target._module_parameters(layer)
        for name, cumulative in target._module_parameters(layer + 1).items():
            parameters = cumulative - earlier[name]
            if quantization.applies_to(f"model.layers.{layer}.{name}"):
                total += int(parameters * quantization.bits_per_weight / 8)
            else:
                total += parameters * full_width
    return total


def _read_delta_net(config: dict[str, Any]) -> DeltaNetShape | None:
    if "linear_num_value_heads" not in config:
        return None
    return DeltaNetShape(
        layers=tuple(index for index, kind in enumerate(config["layer_types"]) if kind == "linear_attention"),
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        convolution_width=config["linear_conv_kernel_dim"],
    )


def _expert_count(config: dict[str, Any]) -> int:
    return config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts") or 0


def _read_experts(config: dict[str, Any]) -> ExpertShape | None:
    """Read the experts of a family whose layout is known. In any other, every weight is taken to be active."""
    count = _expert_count(config)
    if not count or not capabilities(config["model_type"]).has_known_layout:
        return None
    dense_layers = config.get("mlp_only_layers") or ()
    step = config.get("decoder_sparse_step") or 1
    every_layer = range(min(config["num_hidden_layers"], MAX_LAYERS))
    return ExpertShape(
        layers=tuple(layer for layer in every_layer if layer not in dense_layers and (layer + 1) % step == 0),
        count=count,
        per_token=config["num_experts_per_tok"],
        intermediate_size=config.get("moe_intermediate_size") or config["intermediate_size"],
        shared_intermediate_size=config.get("shared_expert_intermediate_size") or 0,
    )
