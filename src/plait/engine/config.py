"""The arguments of an `Engine` as one value, which the ranks check, agree on and resolve."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from plait.config.layout import Layout
from plait.config.lora import Lora
from plait.config.quantization import Quantize
from plait.distributed import job, memory
from plait.distributed.sync import all_gather_call
from plait.engine.optim.factories import OptimizerFactory, SchedulerFactory
from plait.errors import Refusal
from plait.models.ref import make_model_ref
from plait.plan.plan import Plan
from plait.resolve.auto_layout import choose_precision
from plait.resolve.memory.workload import Workload
from plait.resolve.model import ModelSpec
from plait.resolve.resolve import DeviceSpec, Resolved, resolve
from plait.watched import engine_call


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """`Engine` documents the fields. No engine keeps its config, so that the caller's model can be freed."""

    model: str | os.PathLike[str] | nn.Module
    layout: Layout | None = None
    optimizer: OptimizerFactory | None = None
    scheduler: SchedulerFactory | None = None
    clip: float | None = None
    precision: str | None = None
    seed: int = 0
    heads: Mapping[str, nn.Module] | None = None
    num_labels: int | None = None
    lora: Mapping[str, Any] | None = None
    quantize: Quantize | None = None
    dropout: bool = True
    plan: Callable[[Plan], object] | None = None
    freeze: str | Sequence[str] = ()
    images: bool | None = None
    train_vision: bool = False
    moe_router_bias_update_rate: float = 0.0
    tokenizer: Any | None = None
    config: Mapping[str, Any] | None = None
    pretrained: bool | Literal["partly"] = True
    revision: str | None = None
    trust_remote_code: bool = False
    device: job.DeviceType | None = None

    def __post_init__(self) -> None:
        _check_arguments(self.layout, self.optimizer, self.scheduler, self.clip, self.heads)
        if not (isinstance(rate := self.moe_router_bias_update_rate, Real) and 0 <= float(rate) < inf):
            raise Refusal(f"moe_router_bias_update_rate is {rate!r}; it takes a step size such as 0.001, or 0.")

    def model_spec(self) -> ModelSpec:
        model = make_model_ref(
            self.model,
            config=self.config or {},
            pretrained=self.pretrained,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
        )
        lora = None if self.lora is None else Lora.of(self.lora)
        moves_bias = bool(self.moe_router_bias_update_rate)
        return ModelSpec(
            model,
            lora,
            self.freeze,
            self.num_labels,
            self.tokenizer,
            self.plan,
            moves_bias,
            self.quantize,
            self.images,
            self.train_vision,
        )

    @engine_call("Engine")
    def resolve(self, workload: Workload | None = None) -> Resolved:
        """Join the job and resolve the model on its ranks. A recipe passes the `workload`, which it knows ahead."""
        ranks = job.join(self.device)
        layout = (self.layout or Layout()).on(ranks.size)
        if ranks.device.type == "cuda":
            memory.use_expandable_segments()
        device = DeviceSpec(ranks.device.type, choose_precision(self.precision, ranks.device))
        spec = self.model_spec()
        least_memory, host_memory = _agree_on(
            (memory.capacity(ranks.device), memory.capacity(torch.device("cpu"))),
            layout=layout,
            precision=device.precision,
            seed=self.seed,
            clip=self.clip,
            freeze=self.freeze,
            images=self.images,
            train_vision=self.train_vision,
            heads=list(self.heads or ()),
            num_labels=self.num_labels,
            lora=spec.lora,
            quantize=self.quantize,
            dropout=self.dropout,
            moe_router_bias_update_rate=self.moe_router_bias_update_rate,
        )
        workload = workload or Workload(trains=self.optimizer is not None, has_dropout=self.dropout)
        return resolve(spec, layout, workload, device, least_memory, collective=True, host_memory=host_memory)


def _agree_on(capacity: tuple[int, int], **settings: Any) -> tuple[int, int]:
    """Check that the ranks were given the same settings, and return the least device and host memory of any."""
    reports = all_gather_call("Engine", lambda: (settings, capacity))
    first = reports[0][0]
    for rank, (own, _) in enumerate(reports):
        if key := next((key for key in first if own[key] != first[key]), None):
            raise Refusal(
                f"Rank 0 has {key}={first[key]}, but rank {rank} has {own[key]}. Pass the same on every rank."
            )
    return min(device for _, (device, _) in reports), min(host for _, (_, host) in reports)


def _check_arguments(layout: object, optimizer: object, scheduler: object, clip: object, heads: object) -> None:
    if not isinstance(layout, Layout | None):
        raise Refusal(f"layout is a {type(layout).__name__}; pass a plait.Layout, such as Layout(data=2, zero=3).")
    if optimizer is not None and not callable(optimizer):
        raise Refusal("optimizer takes a function, not an optimizer: lambda named: torch.optim.AdamW(named, lr=1e-4).")
    if scheduler is not None and not (callable(scheduler) and optimizer is not None):
        raise Refusal("scheduler takes a function of the optimizer, and needs optimizer= too.")
    if clip is not None and not (isinstance(clip, Real) and float(clip) >= 0):
        raise Refusal(f"clip is {clip!r}; it takes a gradient norm such as 1.0, or None.")
    if heads is not None and not (
        isinstance(heads, Mapping | nn.ModuleDict) and all(isinstance(head, nn.Module) for head in heads.values())
    ):
        raise Refusal("heads takes modules by name, such as {'value': torch.nn.Linear(hidden_size, 1)}.")
