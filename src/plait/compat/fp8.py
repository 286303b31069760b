"""transformers' dequantization of fp8, whose public form changes from release to release."""

import torch


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiply a matrix of fp8, or of fp4 pairs in int8, by a grid of scales that divides it evenly."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, dtype)
