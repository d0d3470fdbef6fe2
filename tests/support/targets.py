"""A tiny target of each family, saved by transformers, and quantized copies that are made with compressed-tensors."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from examples.toy_model import DELTA_NET_SIZES, SIZES, VISION_SIZES, chat_tokenizer, random_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
GEMMA = {"sliding_window": 8, "final_logit_softcapping": 3.0, "pad_token_id": 0, "bos_token_id": 1}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TUNED_FAMILIES = ["qwen3_moe", "qwen3_5_moe", "qwen3_next", "gpt_oss", "qwen3_vl", "qwen3_vl_moe"]
PLAIN_AND_UNSERVED = ["gemma2", "gemma3", "mistral3", "llava", "aya_vision", "qwen2", "mixtral", "granite", "olmo2"]
PLAIN_FAMILIES = ["gemma4", "gemma4_text", "mistral", "phi3", *PLAIN_AND_UNSERVED]
UNSERVED_FAMILIES = ["qwen3_vl", *PLAIN_AND_UNSERVED]
# Each layout, with the scheme of compressed-tensors that rounds its weights.
LAYOUTS = {
    "fp8": "FP8_BLOCK",
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-modelopt": "FP8",
    "nvfp4": "NVFP4A16",
    "nvfp4-modelopt": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "int4": "W4A16_ASYM",
    "awq": "W4A16_ASYM",
    "gptq": "W4A16_ASYM",
}
INT4_GROUP = 32
MATRIX = re.compile(r"model\.layers\.\d+\.(self_attn|mlp|linear_attn)\..*proj\w*\.weight$")


def family_config(family, **sizes):
    sizes = SIZES | sizes
    pairs = sizes["head_dim"] // 2
    mrope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [len(range(i, pairs, 3)) for i in range(3)]}
    qwen_vision = VISION_SIZES | {"out_hidden_size": sizes["hidden_size"]}
    gemma4 = sizes | GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": sizes["vocab_size"]}
    arguments = {
        "qwen3_moe": sizes | EXPERTS | {"mlp_only_layers": [2]},
        "qwen3_next": DELTA_NET_SIZES | sizes | EXPERTS | SHARED_EXPERT,
        "qwen3_5_moe": {
            "text_config": sizes | EXPERTS | SHARED_EXPERT | DELTA_NET_SIZES,
            "vision_config": qwen_vision,
        },
        "gpt_oss": sizes | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
        "qwen3_vl": {"text_config": sizes | {"rope_parameters": mrope}, "vision_config": qwen_vision},
        "qwen3_vl_moe": {"text_config": sizes | EXPERTS | {"rope_parameters": mrope}, "vision_config": qwen_vision},
        "gemma2": sizes | GEMMA,
        "gemma3": {"text_config": sizes | GEMMA | {"final_logit_softcapping": None}, "vision_config": VIT},
        "gemma4": {"text_config": gemma4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}},
        "gemma4_text": gemma4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
        | {"num_experts": 4, "moe_intermediate_size": 64},
        "mistral3": {"text_config": sizes, "vision_config": VIT, "tie_word_embeddings": False},
        "llava": {"text_config": sizes, "vision_config": VIT},
        "aya_vision": {"text_config": sizes | {"bos_token_id": 1}, "vision_config": VIT},
    }.get(family, sizes | {"pad_token_id": 0})
    if family == "gemma4":
        arguments["text_config"]["layer_types"] = ["sliding_attention", "full_attention"] * 3
    if family == "qwen3_5_moe":
        arguments["text_config"]["rope_parameters"] = mrope | {"partial_rotary_factor": 1.0}
    return transformers.AutoConfig.for_model(family, **arguments)


def save_family(folder, family, **sizes):
    """Its norms, biases and sinks are random too, so that each of them matters."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if family in ("llama", "qwen3", "hybrid"):
        model = random_model(family, **sizes)
    else:
        config = family_config(family, **sizes)
        is_wrapper = config.get_text_config() is not config
        auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
        model = auto.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or name.endswith("bias"):
            tensor += 0.1 * torch.randn_like(tensor) + 2 * name.endswith("sinks")
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def transformers_model(folder, **options):
    """The whole model, as transformers loads it."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32, **options)


def save_quantized(source, folder, layout):
    """Returns `folder`'s two new models: the quantized one, and one with the values that the library reads from it."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(LAYOUTS[layout], ["Linear"])
    if LAYOUTS[layout] == "W4A16_ASYM":
        scheme.weights.group_size = INT4_GROUP
    stored, values = {}, load_file(source / "model.safetensors")
    is_gpt_oss = "model.layers.0.self_attn.sinks" in values
    for name, weight in values.items():
        if is_gpt_oss and name.endswith(("gate_up_proj", "down_proj")):
            tensors, rounded = compress(weight.mT.flatten(0, 1), scheme)
            stored[f"{name}_blocks"] = tensors["weight_packed"].view(len(weight), weight.shape[2], -1, 16)
            stored[f"{name}_scales"] = tensors["weight_scale"].view(len(weight), weight.shape[2], -1)
            values[name] = rounded.view(weight.mT.shape).mT.contiguous()
        elif not is_gpt_oss and MATRIX.search(name) and len(weight) % 8 == 0:
            order = torch.arange(weight.shape[1])
            if layout == "gptq":  # by importance, which is the same for matrices that share their input
                order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            tensors, rounded = compress(weight[:, order], scheme)
            values[name] = rounded[:, order.argsort()].contiguous()
            for key, tensor in in_layout(layout, tensors, order).items():
                stored[name.removesuffix("weight") + key] = tensor.contiguous()
        else:
            stored[name] = weight
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"} if is_gpt_oss else quantization_config(layout, scheme)
    for copy, tensors in (("quantized", stored), ("rounded", values)):
        shutil.copytree(source, folder / copy)
        save_file(tensors, folder / copy / "model.safetensors", metadata={"format": "pt"})
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return folder / "quantized", folder / "rounded"


def compress(weight, scheme):
    """Returns a matrix's compressed tensors, and the values that they stand for."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = scheme.weights
    if args.block_structure:
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128))
        groups = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    elif args.strategy == "tensor":
        groups = weight.reshape(1, -1)
    else:
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    tensors = {"weight": weight}
    if args.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    global_scale = tensors.get("weight_global_scale")
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)
    tensors |= {"weight_scale": scale, "weight_zero_point": zero_point}
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    compressed = BaseCompressor.get_value_from_registry(scheme.format).compress(tensors, scheme)
    return compressed, fake_quantize(weight, scale, zero_point, args, global_scale=global_scale).contiguous()


def in_layout(layout, tensors, order):
    """Renames and repacks a matrix's tensors as the other libraries store them."""
    if layout == "fp8":
        return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}
    if layout == "fp8-modelopt":
        return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale"][0], "input_scale": torch.ones(())}
    if layout == "nvfp4-modelopt":
        tensor_scale = 1 / tensors["weight_global_scale"][0]
        return {
            "weight": tensors["weight_packed"],
            "weight_scale": tensors["weight_scale"],
            "weight_scale_2": tensor_scale,
        }
    if layout not in ("awq", "gptq"):
        return tensors
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    scales = tensors["weight_scale"].T
    codes = unpack_from_int32(tensors["weight_packed"], 4, torch.Size(tensors["weight_shape"].tolist())).T
    zeros = unpack_from_int32(tensors["weight_zero_point"], 4, scales.T.shape, packed_dim=0).T
    if layout == "awq":
        codes, zeros = (one.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for one in (codes, zeros))
        return {"qweight": pack_to_int32(codes, 4), "qzeros": pack_to_int32(zeros, 4), "scales": scales}
    position = order.argsort()
    return {
        "qweight": pack_to_int32(codes[position], 4, packed_dim=0),
        "qzeros": pack_to_int32((zeros + 7) % 16 - 8, 4),
        "scales": scales,
        "g_idx": (position // INT4_GROUP).int(),
    }


def quantization_config(layout, scheme):
    from compressed_tensors.quantization import QuantizationConfig

    if layout == "fp8":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    if layout.endswith("modelopt"):
        return {"quant_method": "modelopt", "quant_algo": layout.split("-")[0].upper(), "ignore": ["lm_head"]}
    if layout == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": INT4_GROUP, "zero_point": True, "version": "gemm"}
    if layout == "gptq":
        return {"quant_method": "gptq", "bits": 4, "group_size": INT4_GROUP, "sym": False, "desc_act": True}
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed", ignore=["lm_head"]
    )
    return config.model_dump(mode="json")
