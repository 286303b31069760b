"""torch's scaled dot-product attention (SDPA) on shapes that change from call to call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.backends import cuda
from transformers import AttentionMaskInterface


@contextmanager
def disable_cudnn_sdpa() -> Iterator[None]:
    """On Hopper and later SDPA prefers cuDNN, which builds a plan for each new shape. The other back ends need none.

    The switch holds for all threads, so a replay in backward takes the back end that forward took.
    """
    was_enabled = cuda.cudnn_sdp_enabled()
    if cuda.math_sdp_enabled():  # a caller who has turned that off might be left with no back end
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def assume_padding(has_padding: bool) -> Iterator[None]:
    """Tell transformers' masks for SDPA whether any row is padded, which they would wait for the GPU to find out."""
    stock = AttentionMaskInterface()["sdpa"]
    known: dict[str, Any] = {"allow_is_causal_skip": False} if has_padding else {"attention_mask": None}
    AttentionMaskInterface.register("sdpa", lambda *args, **options: stock(*args, **options | known))
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", stock)
