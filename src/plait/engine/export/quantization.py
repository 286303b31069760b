"""Describing a quantized base, so that stock transformers and bitsandbytes can quantize it the same way."""

from collections.abc import Collection, Iterator
from typing import Any, cast

from transformers.quantizers.quantizers_utils import should_convert_module

from plait.config.quantization import QuantType
from plait.models import linear
from plait.models.classifier import SCORE
from plait.models.quantization.qlora import common_dtype
from plait.models.quantization.saved import SavedQuantization
from plait.models.source import WeightLoader
from plait.names import enclosing, is_inside, parent


def describe_quantization(source: WeightLoader) -> SavedQuantization | None:
    if (quantization := source.quantization) is None:
        return None
    model, weights = source.whole_model, quantization.weights
    stored_as = source.origin.quant_method() if source.origin else None
    layers = [name for name, module in model.named_modules() if linear.is_plain(module)]
    # transformers doesn't quantize files that it has dequantized, and has no setting for the block size.
    has_stock_blocks = quantization.type == QuantType(quantization.type.name)
    is_stock = stored_as == "bitsandbytes" or (stored_as is None and has_stock_blocks)
    quantized = {name for name in layers if f"{name}.weight" in weights and is_stock}
    skipped = [name for name in (*layers, *([SCORE] if source.labels else [])) if name not in quantized]
    others = [name for name in weights if parent(name) not in quantized]
    dtype = common_dtype(weights, source.stored_dtypes)
    return SavedQuantization(
        cast(Any, quantization.type.name),
        cast(Any, quantization.type.block_size),
        quantization.type.nested,
        dict(weights),
        cast(Any, str(dtype).removeprefix("torch.")),
        stored_as,
        _skip_patterns(skipped, quantized) if quantized and not stored_as else None,
        _endings(others, model),
    )


def unloadable_in_stock(source: WeightLoader) -> bool:
    """Return whether the base is in bitsandbytes' format in other than linear layers that peft leaves frozen."""
    if source.origin is None or source.origin.quant_method() != "bitsandbytes":
        return False
    layers = {f"{name}.weight" for name, module in source.whole_model.named_modules() if linear.is_plain(module)}
    whole = source.adapters.config.modules_to_save or () if source.adapters else ()
    packed = source.packed_names & source.whole_model.state_dict().keys()
    return not packed or any(name not in layers or enclosing(name, whole) for name in packed)


def _skip_patterns(skipped: list[str], quantized: Collection[str]) -> list[str]:
    """Name a tower by its root, and a layer that each block has by its ending."""
    patterns: list[str] = []
    for name in skipped:
        if should_convert_module(name, patterns):
            roots = [root for root in _beginnings(name) if not any(part.isdigit() for part in root.split("."))]
            short = (
                pattern
                for pattern in (*roots, *_ends(name))
                if all(should_convert_module(other, [pattern]) and not is_inside(other, pattern) for other in quantized)
            )
            patterns.append(next(short, name))
    return patterns


def _endings(weights: list[str], model: Any) -> list[str]:
    """Return endings that these parameters' names have, and no other's."""
    others = tuple(f".{name}" for name in dict(model.named_parameters()).keys() - set(weights))
    endings: list[str] = []
    for name in (f".{name}" for name in weights):
        if not name.endswith(tuple(endings)):
            ends = (f".{end}" for end in _ends(name[1:]) if "." in end)
            endings.append(next((end for end in ends if not any(other.endswith(end) for other in others)), name))
    return endings


def _beginnings(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _ends(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[-count:]) for count in range(1, len(parts) + 1))
