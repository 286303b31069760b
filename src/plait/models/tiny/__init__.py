"""The tiny model: the user's model with its config shrunk, which keeps its awkward traits. Every probe runs on it.

It keeps the class, the tying, the head counts and one block of each kind. Widths, the vocabulary and the experts
shrink, and so does every length at which behaviour changes, so that short samples cross windows and thresholds.
A vision tower shrinks to images of a few tokens. Other towers never run, so they only have to build.
"""

from plait.models.tiny.chunks import short_chunks
from plait.models.tiny.config import (
    CHOSEN_EXPERT_KEYS,
    EXPERT_GROUP_KEYS,
    EXPERT_KEYS,
    MLP_WIDTH_KEYS,
    POSITION_KEYS,
    POSITIONS,
    ROTARY_THRESHOLD,
    SPARSE_BUDGET_KEYS,
    VOCABULARY,
    VOCABULARY_KEYS,
    WINDOW_KEYS,
    SizeOverrides,
)
from plait.models.tiny.experts import expert_overrides, tiny_expert_count
from plait.models.tiny.model import CannotShrink, make_tiny_model, perturb, random_tokens, shrink, silence_transformers

__all__ = [
    "CHOSEN_EXPERT_KEYS",
    "EXPERT_GROUP_KEYS",
    "EXPERT_KEYS",
    "MLP_WIDTH_KEYS",
    "POSITIONS",
    "POSITION_KEYS",
    "ROTARY_THRESHOLD",
    "SPARSE_BUDGET_KEYS",
    "VOCABULARY",
    "VOCABULARY_KEYS",
    "WINDOW_KEYS",
    "CannotShrink",
    "SizeOverrides",
    "expert_overrides",
    "make_tiny_model",
    "perturb",
    "random_tokens",
    "short_chunks",
    "shrink",
    "silence_transformers",
    "tiny_expert_count",
]
