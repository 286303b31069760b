"""Quantized checkpoints."""

from typing import Any

from plait.errors import Refusal
from plait.models.files import StoredTensor


def pop_quantization(config: Any, name: str) -> Any | None:
    """Take the quantization out of the config of the model `name` and return it, or refuse it."""
    if getattr(config, "quantization_config", None):
        raise Refusal(f"model.name={name} is quantized and can't be trained. Use its original weights.")
    return None


def dequantized(tensors: list[StoredTensor], config: Any, name: str) -> list[StoredTensor]:
    """Return the tensors as the unquantized checkpoint has them. `config` is the model's, as it is stored."""
    return tensors
