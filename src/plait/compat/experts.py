"""The private names of transformers' experts interface."""

from typing import Any

import torch


def set_implementation(experts: Any, name: str) -> None:
    """Set `experts_implementation` without asking whether the model supports it, which the probe finds out."""
    experts.config._experts_implementation_internal = name


def get_implementation(experts: Any) -> str | None:
    name: str | None = experts.config._experts_implementation
    return name


def activate(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """Apply what the model has between its experts' two products, such as SwiGLU."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def has_post_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def post_norm(experts: Any, output: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(output, expert_ids)
