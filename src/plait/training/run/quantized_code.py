"""The lines of a model card's code that quantize an adapter's base as it was in training."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from plait.models.quantization.saved import SavedQuantization

_DEQUANTIZED = {
    "fp8": ("FineGrainedFP8Config", "dequantize=True"),
    "mxfp8": ("FineGrainedFP8Config", "dequantize=True"),
    "mxfp4": ("Mxfp4Config", "dequantize=True"),
    "compressed-tensors": ("CompressedTensorsConfig", "dequantize=True"),
}
_WEIGHTS_ONLY = """
# LLM.int8() would also quantize activations, which training didn't. This threshold makes all of them outliers.
for module in model.modules():
    if isinstance(module, bnb.nn.Linear8bitLt):
        module.state.threshold = 1e-7"""
_KEEP_SCALES = """\
        module.init_8bit_state()
        module.init_8bit_state = lambda: None  # on the CPU, peft's DoRA would have it run again and lose the scales"""
# bitsandbytes' `replace_parameter_4bit` would save memory, but on top of it peft adds LoRA's term again with each pass.
_OTHER_WEIGHTS = """
# transformers doesn't quantize these weights, so they get the values that they had in training.
endings = {endings}
for name, weight in list(model.named_parameters()):
    if name.replace(".base_layer", "").endswith(endings):"""
_TRANSPOSED = """\
        weight = weight.T  # bitsandbytes quantizes a Conv1D as a Linear"""
_IN_FOUR_BITS = """\
        values = weight.float().contiguous()
        codes, state = bnb.functional.quantize_4bit(values, blocksize={block_size}, quant_type="{type}")
        weight.data.copy_(bnb.functional.dequantize_4bit(codes, state))"""
_IN_INT8 = """\
        codes, absmax, _ = bnb.functional.int8_vectorwise_quant(weight.half().contiguous().flatten(0, -2))
        weight.data.copy_(bnb.functional.int8_vectorwise_dequant(codes, absmax).view_as(weight))"""


class QuantizedCode(NamedTuple):
    imports: tuple[str, ...] = ()
    config_class: str | None = None
    """What to import from transformers."""
    before: str = ""
    arguments: str = ""
    """More arguments for `from_pretrained`."""
    after: str = ""


def quantized_code(base: SavedQuantization | None, precision: str | None, is_dora: bool) -> QuantizedCode:
    if base is None:
        return QuantizedCode()
    # In bf16, peft would round away much of a small adapter's term. Plain files have the same values in fp32.
    is_wide = precision in ("fp32", "fp64") and base.stored_as is None
    is_int8, dtype = base.type == "int8", f"torch.{'float32' if is_wide else base.dtype}"
    config_class, settings = _DEQUANTIZED.get(base.stored_as or "", (None, ""))
    if base.skip_modules is not None:
        four_bits = ["load_in_4bit=True", f'bnb_4bit_quant_type="{base.type}"', f"bnb_4bit_compute_dtype={dtype}"]
        lines = ["load_in_8bit=True"] if is_int8 else four_bits
        lines.append(f"llm_int8_skip_modules={json.dumps(base.skip_modules)}")
        config_class, settings = "BitsAndBytesConfig", "".join(f"\n    {line}," for line in lines) + "\n"
    after = []
    if is_int8 and (base.is_in_files or base.skip_modules is not None):
        after += [_WEIGHTS_ONLY, _KEEP_SCALES] if is_dora else [_WEIGHTS_ONLY]
    after += _rounding_in_place(base)
    return QuantizedCode(
        ("import bitsandbytes as bnb", "import torch") if after else ("import torch",),
        config_class,
        f"quantization = {config_class}({settings})" if config_class else "",
        f", dtype={dtype}" + (", quantization_config=quantization" if config_class else ""),
        "\n".join(after),
    )


def _rounding_in_place(base: SavedQuantization) -> Iterator[str]:
    transposed = [f".{name}" for name, is_transposed in base.weights.items() if is_transposed]
    by_orientation: dict[bool, list[str]] = {}
    for ending in base.other_weights:
        by_orientation.setdefault(any(name.endswith(ending) for name in transposed), []).append(ending)
    for is_transposed, endings in by_orientation.items():
        yield _OTHER_WEIGHTS.format(endings=f"({json.dumps(endings)[1:-1]},)")
        if is_transposed:
            yield _TRANSPOSED
        yield _IN_INT8 if base.type == "int8" else _IN_FOUR_BITS.format(block_size=base.block_size, type=base.type)
