"""Turning a saved model into a quantized checkpoint, with the keys and settings that its makers publish.

Each function rewrites a folder that has one `model.safetensors`, and returns the tensors that the checkpoint now stands
for, in bf16 and under the folder's old keys. Those come from transformers or from the compressed-tensors library.
`quantizes` is a regular expression that finds the keys of the weights to quantize.
"""

import json
import re
import shutil
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

PROJECTIONS = r"^(?!.*(vision|visual|projector|eh_proj)).*(_proj(_with_mqa)?(\.weight)?|\.w[123]\.weight)$"


def quantize_fp8(folder, block=(128, 128), quantizes=PROJECTIONS, scale_dtype=torch.float32):
    """As DeepSeek V3 and Qwen3 have it, or with `block=None` as Ministral 3 does. 1-byte scales are powers of two."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def quantize(key, weight):
        *stack, rows, columns = weight.shape
        height, width = block or (rows, columns)
        padded = pad(weight.float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        scales = blocks.abs().amax((-3, -1)).clamp(min=1e-6) / 448
        scales = scales.log2().ceil().exp2() if scale_dtype.itemsize == 1 else scales.to(scale_dtype).float()
        codes = (blocks / scales[..., None, :, None]).clamp(-448, 448).reshape(padded.shape).to(torch.float8_e4m3fn)
        scales = (scales.log2() + 127).byte() if scale_dtype == torch.uint8 else scales.to(scale_dtype)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
        parts = {key: codes[..., :rows, :columns], f"{key}_scale_inv": scales if block or stack else scales.reshape(())}
        if block is None:
            parts[key.removesuffix("weight") + ("_" if stack else "") + "activation_scale"] = torch.ones(stack)
        return parts, values[..., :rows, :columns]

    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if block else "static",
        "weight_block_size": block,
        "modules_to_not_convert": ["lm_head"],
    }
    return _rewrite(
        folder, quantizes, quantize, settings | ({"scale_fmt": "ue8m0"} if scale_dtype.itemsize == 1 else {})
    )


def quantize_mxfp4(folder, quantizes=r"experts\.(gate_up|down)_proj$"):
    """As gpt-oss has it. The model's hidden and intermediate sizes must be multiples of 32."""
    from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

    def quantize(key, weight):
        blocks = weight.float().mT.contiguous().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1).clamp(min=1e-6) / 6).log2().ceil()
        levels = torch.tensor(FP4_VALUES[:8])
        codes = torch.bucketize(blocks.abs() / exponents.exp2()[..., None], (levels[1:] + levels[:-1]) / 2).byte()
        codes += 8 * (blocks < 0).byte()
        packed, scales = codes[..., ::2] | codes[..., 1::2] << 4, (exponents + 127).byte()
        return {f"{key}_blocks": packed, f"{key}_scales": scales}, convert_moe_packed_tensors(packed, scales)

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    expected = _rewrite(folder, quantizes, quantize, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    with edited_config(folder) as config:
        del config["dtype"]  # the published config names none
    return expected


def quantize_compressed(folder, format="pack-quantized", quantizes=PROJECTIONS, **weights):
    """As compressed-tensors writes it. `weights` are its `QuantizationArgs`, by default those of Kimi K2's int4."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights = weights or {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def quantize(key, weight):
        rows, columns = weight.shape
        sizes = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
        height, width = sizes.get(args.strategy, (1, args.group_size))
        blocks = (
            pad(weight, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
        )
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        parts = {"weight": weight}
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        if args.strategy == "tensor_group":
            parts["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero_point = calculate_qparams(low, high, args, parts.get("weight_global_scale"))
        parts = compressor.compress(parts | {"weight_scale": scale, "weight_zero_point": zero_point}, scheme)
        values = compressor.decompress(parts, scheme)["weight"]
        return {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, values

    settings = {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": args.model_dump(mode="json")}},
        "ignore": ["lm_head"],
    }
    return _rewrite(folder, quantizes, quantize, settings)


def save_unquantized(folder, tensors, twin):
    """Write what one of the functions above returned for `folder` as a checkpoint in bf16."""
    shutil.copytree(folder, twin)
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    with edited_config(twin) as config:
        del config["quantization_config"]
    return twin


@contextmanager
def edited_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def edited_tensors(folder):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def _rewrite(folder, quantizes, quantize, settings):
    with edited_tensors(folder) as tensors:
        tensors |= {key: tensor.bfloat16() for key, tensor in tensors.items() if tensor.is_floating_point()}
        expected = dict(tensors)
        keys = [key for key, tensor in tensors.items() if re.search(quantizes, key) and tensor.ndim > 1]
        assert keys, f"{quantizes} finds no weight"
        for key in keys:
            parts, values = quantize(key, tensors.pop(key))
            tensors |= parts
            expected[key] = values.bfloat16().contiguous()
    with edited_config(folder) as config:
        for own in (config, *(value for value in config.values() if isinstance(value, dict) and "dtype" in value)):
            own["dtype"] = "bfloat16"
        config["quantization_config"] = settings
    return expected
