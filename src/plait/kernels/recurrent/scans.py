"""Running a convolution or a scan over packed sequences, so that no state crosses a sequence's end.

Code that takes boundaries gets all sequences in one call. Any other gets them as a few padded batches.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from plait import fast_paths
from plait.compat.hub_kernels import KernelFunction
from plait.fast_paths import FastPath
from plait.kernels.recurrent import varlen
from plait.kernels.recurrent.sequences import PackedSequences
from plait.self_test import is_close, passes_self_test

log = logging.getLogger("plait")

LONGEST_CHUNK = {"cpu": 32, "cuda": 64}
"""Torch's code pads to whole chunks and is quadratic within one, and Mamba-2's configs ask for 256 tokens."""
_TEST_LENGTHS = (3, 1, 9, 2, 27, 5, 11)
"""They follow a sequence that is a little longer than a chunk."""
_TOLERANCE = 0.05


@dataclass(frozen=True)
class Scan:
    """How one of the kernels is called. The arguments have the names that transformers' fallbacks give them."""

    per_token: tuple[str, ...]
    token_dim: int
    """In those arguments, and in the output."""
    boundaries: Callable[[PackedSequences], Mapping[str, Tensor]] | None = None
    test_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Where the self-test's values must lie for the state to last, so that a leak shows. Others are from -1 to 1."""
    returns_state: bool = False
    varlen: Callable[..., Tensor] | None = None
    """The same in torch, for packed sequences."""
    like_output: str = "hidden_states"
    """The argument that has the output's shape. Those with fewer heads have one for each group of its heads."""
    shared: tuple[str, ...] = ()
    """The per-token arguments that have no dimension for heads, and that all heads read."""
    per_head: tuple[str, ...] = ()
    """The weights, whose first dimension is the heads. Each channel of Mamba-1 counts as a head."""
    look_back: Callable[[Mapping[str, Any]], int] | None = None
    """Tells from a convolution's arguments how many earlier tokens it reads."""


def _convolution_look_back(arguments: Mapping[str, Any]) -> int:
    return (arguments["weight"].shape[-1] - 1) * arguments.get("dilation", 1)


_DELTA_RULE = Scan(
    ("query", "key", "value", "g", "beta"),
    1,
    attrgetter("cu_seqlens"),
    {"g": (-0.1, 0), "beta": (0, 1)},
    returns_state=True,
    like_output="value",
)
_MAMBA_TOKENS, _SLOW_DECAY = ("hidden_states", "dt", "B", "C", "z"), {"A": (-0.1, -0.01), "dt": (0.1, 1)}
SCANS = {
    "causal_conv1d_fn": Scan(
        ("hidden_states",), 2, attrgetter("seq_idx"), varlen=varlen.causal_conv1d, look_back=_convolution_look_back
    ),
    "chunk_gated_delta_rule": replace(_DELTA_RULE, varlen=varlen.gated_delta_rule),
    "chunk_kda": _DELTA_RULE,
    "mamba_chunk_scan_combined": Scan(
        _MAMBA_TOKENS, 1, attrgetter("seq_idx"), _SLOW_DECAY, per_head=("A", "D", "dt_bias")
    ),
    "selective_scan_fn": Scan(
        _MAMBA_TOKENS, 2, None, _SLOW_DECAY, shared=("B", "C"), per_head=("A", "D", "delta_bias")
    ),
}
"""By their names in causal-conv1d, flash-linear-attention and mamba-ssm."""

_self_tests: dict[Any, bool] = {}


class ShardedSequences(ABC):
    """Sequences of which a layer sees only this context rank's tokens."""

    tokens: int
    whole: PackedSequences | None
    """The boundaries for a layer that has gathered them, if they are packed."""

    @abstractmethod
    def run(self, call: "ScanCall") -> Tensor:
        """Return this rank's tokens of what the call gives on the whole sequences."""


Sequences = PackedSequences | ShardedSequences


def run_packed(function: KernelFunction, sequences: Sequences, args: Any, kwargs: Any) -> Any:
    """Return what `function` gives for each of the sequences alone."""
    scan = SCANS[function.name]
    arguments = dict(zip(function.signature.parameters, args, strict=False)) | kwargs
    shape = arguments[scan.per_token[0]].shape
    batch_shape = shape[0], shape[scan.token_dim]
    if batch_shape[0] * batch_shape[1] != sequences.tokens:
        raise ValueError(f"{function.name} gets a {tuple(shape)} tensor for {sequences.tokens} packed tokens.")
    names = [name for name in scan.per_token if arguments.get(name) is not None]
    tokens = {name: arguments.pop(name).movedim(scan.token_dim, 1).flatten(0, 1) for name in names}
    call = ScanCall(function, scan, tokens, arguments)
    output = sequences.run(call) if isinstance(sequences, ShardedSequences) else call.run(sequences)
    output = output.unflatten(0, batch_shape).movedim(1, scan.token_dim)
    return (output, None) if scan.returns_state else output


@dataclass(frozen=True)
class ScanCall:
    function: KernelFunction
    scan: Scan
    tokens: dict[str, Tensor]
    """The arguments that have a value for each token. Like the results, they have the tokens in dimension 0."""
    others: dict[str, Any]

    def run(self, sequences: PackedSequences) -> Tensor:
        return self.in_kernel(sequences) if _can_use_kernel(self) else self.in_torch(sequences)

    def in_kernel(self, sequences: PackedSequences) -> Tensor:
        if self.scan.boundaries is None:
            return self._in_batches(self.function.stock, sequences, 1)
        # causal-conv1d takes boundaries only where the channels lie last in memory.
        whole = {name: tensor.contiguous()[None] for name, tensor in self.tokens.items()}
        return self._run(self.function.stock, whole, **self.scan.boundaries(sequences))

    def in_torch(self, sequences: PackedSequences) -> Tensor:
        chunks = {}
        if parameter := self.function.signature.parameters.get("chunk_size"):
            asked = self.others.get("chunk_size", parameter.default)
            chunks["chunk_size"] = min(asked, LONGEST_CHUNK[sequences.device.type])
        if self.scan.varlen is not None:
            return self.scan.varlen(sequences, **self.tokens | self.others | chunks)
        return self._in_batches(self.function.fallback, sequences, chunks.get("chunk_size", 1), **chunks)

    def _in_batches(self, run: Callable[..., Any], sequences: PackedSequences, multiple: int, **more: Any) -> Tensor:
        shapes, sources, places = sequences.padded(multiple)
        sizes = [count * length for count, length in shapes]
        parts = {name: tensor.index_select(0, sources).split(sizes) for name, tensor in self.tokens.items()}
        outputs = [
            self._run(run, {name: own[number].unflatten(0, shape) for name, own in parts.items()}, **more)
            for number, shape in enumerate(shapes)
        ]
        return torch.cat(outputs).index_select(0, places)

    def _run(self, run: Callable[..., Any], batch: dict[str, Tensor], **more: Any) -> Tensor:
        dim, parameters = self.scan.token_dim, self.function.signature.parameters.values()
        given = self.others | more | {name: tensor.movedim(1, dim) for name, tensor in batch.items()}
        # The kernels have other names for the arguments that they require.
        required = [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
        output = run(*[given.pop(name) for name in required], **given)
        return (output[0] if self.scan.returns_state else output).movedim(dim, 1).flatten(0, 1)


def _can_use_kernel(call: ScanCall) -> bool:
    first, function, path = next(iter(call.tokens.values())), call.function, FastPath.RECURRENT_KERNELS
    if not (fast_paths.applies(path, _skip_reason(call, first)) and fast_paths.is_allowed(path)):
        return False
    # The kernels have limits on widths and options, which differ between models, layers and tensor ranks.
    options = (call.others.get(name) for name in function.signature.parameters)
    described = repr([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in options])
    key = function, first.device, first.dtype, described, *(tensor.shape[1:] for tensor in call.tokens.values())
    if key not in _self_tests:
        _self_tests[key] = passes_self_test(path, lambda: _kernel_matches_torch(call, first.device), first.device)
    if _self_tests[key]:
        fast_paths.record_run(path)
    return _self_tests[key]


def _skip_reason(call: ScanCall, first: Tensor) -> str | None:
    if not first.is_cuda or first.dtype == torch.float64:
        return "they are for GPUs, and not for fp64"
    if not call.function.is_installed:
        return _report_missing(call.function.package)
    return "causal_conv1d has no dilation" if call.others.get("dilation", 1) != 1 else None


@cache
def _report_missing(package: str) -> str:
    reason = f"{package} can't be imported"
    log.info("Recurrent layers run slower torch code, since %s. plait's extra `hybrid` installs it.", reason)
    return reason


def _kernel_matches_torch(call: ScanCall, device: torch.device) -> bool:
    """Compare outputs and gradients on random sequences that have this call's widths and options."""
    chunk = call.others.get("chunk_size", LONGEST_CHUNK["cuda"])
    sequences = PackedSequences([[chunk + 6, *_TEST_LENGTHS]], device)

    def draw(name: str, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape).uniform_(*call.scan.test_ranges.get(name, (-1, 1))).requires_grad_()

    tokens = {name: draw(name, each, sequences.tokens, *each.shape[1:]) for name, each in call.tokens.items()}
    weights = {
        name: draw(name, each, *each.shape)
        for name, each in call.others.items()
        if isinstance(each, Tensor) and each.is_floating_point()
    }
    trial, leaves = replace(call, tokens=tokens, others=call.others | weights), [*tokens.values(), *weights.values()]
    outputs = trial.in_kernel(sequences), trial.in_torch(sequences)
    grad_output = torch.randn_like(outputs[0])
    found, expected = (
        [output, *torch.autograd.grad(output, leaves, grad_output.to(output.dtype), materialize_grads=True)]
        for output in outputs
    )
    return all(is_close(one, other, _TOLERANCE) for one, other in zip(found, expected, strict=True))
