"""The parallel layout: how many ranks lie on each axis, and the memory options."""

import re
import shlex
from dataclasses import Field, asdict, dataclass, field, fields, replace
from itertools import count
from math import gcd, isqrt
from numbers import Real
from typing import Any, Self

from plait.errors import Refusal

TENSOR_MODES = ("1d", "2d", "2.5d", "3d")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
OFFLOADS = ("none", "optimizer", "parameters", "auto")
MAX_RANKS = 2**20
"""The most ranks that one axis may have."""


def _option(default: Any, example: str) -> Any:
    """Declares a field of `Layout`, which is thereby also a key of a recipe. Error messages quote the example."""
    return field(default=default, metadata={"example": example})


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a model is spread over ranks. No field changes the results, and plait chooses those left at `None`.

    Args:
        data: data-parallel ranks in all; by default the ranks left over.
        zero: 0 shards nothing, 1 the optimizer state, 2 gradients too, 3 parameters too.
        replicas: the data ranks form this many groups, each sharding within itself.
        context: ranks that each hold a shard of every row's tokens. ZeRO shards over them too.
        expert: data and context ranks, within one such group, over which each block's experts are spread.
        tensor: ranks that split each layer between them.
        tensor_mode: `1d`; or `2d`, `2.5d` or `3d`, which arrange them in a mesh that shards activations too.
        tensor_depth: the depth of a `2.5d` mesh.
        sequence_parallel: in `1d`, the tensor ranks also split norms and residuals, along the sequence.
        pipeline: ranks that each run some of the blocks, one after the other.
        pipeline_schedule: `gpipe`, `1f1b`, `interleaved` or `zero-bubble`.
        recompute: the share of blocks that use activation checkpointing, 0 to 1.
        recompute_attention: whether those blocks also run attention again, in place of saving its output on GPUs.
        offload: `optimizer` keeps master weights, gradients and optimizer state on the host; `parameters` also sends
            each block's weights to the device only for its use; `auto` keeps on the device as much as fits.
        offload_activations: whether what activation checkpointing saves waits on the host for backward.
        tile_tokens: most tokens on which a block's MLP and norms run at once, or 0 for all.
        device_memory: what a rank may use of its device, such as `"24GiB"`, for all that is chosen.
        micro_batch_tokens: most tokens in one forward pass; a longer row goes alone.
        share_prefixes: whether rows that begin with the same untargeted tokens compute them once. If it is unset, only
            a recipe's objective turns it on.
    """

    data: int | None = _option(None, "2")
    zero: int | None = _option(None, "3")
    replicas: int = _option(1, "2")
    context: int = _option(1, "2")
    expert: int = _option(1, "2")
    tensor: int = _option(1, "2")
    tensor_mode: str = _option("1d", "2d")
    tensor_depth: int = _option(1, "2")
    sequence_parallel: bool = _option(False, "true")
    pipeline: int = _option(1, "2")
    pipeline_schedule: str = _option("1f1b", "zero-bubble")
    recompute: float | None = _option(None, "0.5")
    recompute_attention: bool | None = _option(None, "true")
    offload: str = _option("none", "optimizer")
    offload_activations: bool | None = _option(None, "true")
    tile_tokens: int | None = _option(None, "4096")
    device_memory: int | str = _option("all", "24GiB")
    micro_batch_tokens: int | None = _option(None, "2048")
    share_prefixes: bool | None = _option(None, "true")

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type in (int, int | None) and option.name != "zero":
                _check_count(option, getattr(self, option.name))
        if self.zero is not None and (type(self.zero) is not int or not 0 <= self.zero <= 3):
            raise Refusal(f"layout.zero is {self.zero!r}; it takes 0, 1, 2 or 3.")
        for option in fields(self):
            value = getattr(self, option.name)
            is_open = value is None and option.default is None
            if option.type in (bool, bool | None) and type(value) is not bool and not is_open:
                raise Refusal(f"layout.{option.name} is {value!r}; it takes true or false.")
        for key, names in (("tensor_mode", TENSOR_MODES), ("pipeline_schedule", SCHEDULES), ("offload", OFFLOADS)):
            if getattr(self, key) not in names:
                raise Refusal(f"layout.{key} is {getattr(self, key)!r}; it takes one of {', '.join(names)}.")
        _check_tensor_mesh(self)
        parse_bytes(self.device_memory)
        share = self.recompute
        if share is not None and not (isinstance(share, Real) and 0 <= share <= 1):
            raise Refusal(f"layout.recompute is {share!r}; it takes a share from 0 to 1, such as 0.5.")
        if self.data is not None and self.data % self.replicas:
            raise Refusal(
                f"layout.replicas={self.replicas} doesn't divide the {self.data} data ranks. "
                f"Set layout.replicas to one of {', '.join(map(str, divisors(self.data)))}."
            )
        if (within := self.shard_ranks) % self.expert:
            kind = "data and context" if self.context > 1 else "data"
            ranks = f"{within} {kind} rank{'s' * (within > 1)}{' of each replica' * (self.replicas > 1)}"
            raise Refusal(
                f"layout.expert={self.expert} doesn't divide the {ranks}, from which its ranks are taken. "
                f"Set layout.expert to one of {', '.join(map(str, divisors(within)))}, "
                f"or layout.data to a multiple of {self._fewest_data_ranks}."
            )

    @property
    def ranks(self) -> int:
        """The number of ranks in this layout. If `data` is left open, it is the fewest that it can run on."""
        return self.data_ranks * self.context * self.tensor * self.pipeline

    @property
    def data_ranks(self) -> int:
        return self.data or self._fewest_data_ranks

    @property
    def shard_ranks(self) -> int:
        """The data and context ranks of one replica, over which ZeRO shards and experts may be spread."""
        return self.data_ranks // self.replicas * self.context

    @property
    def _fewest_data_ranks(self) -> int:
        return self.replicas * self.expert // gcd(self.expert, self.context)

    def on(self, ranks: int) -> Self:
        """Returns this layout with `data` set for a job of `ranks` ranks, or refuses a job that it doesn't fit."""
        data, left_over = divmod(ranks, self.context * self.tensor * self.pipeline)
        if left_over or self.data not in (None, data):
            axes = {key: getattr(self, key) for key in ("context", "tensor", "pipeline") if getattr(self, key) > 1}
            named = format_settings({"data": self.data} | axes if self.data else axes)
            tensor = gcd(ranks, self.tensor)
            pipeline = gcd(ranks // tensor, self.pipeline)
            one_d = {"tensor_mode": "1d", "tensor_depth": 1} if tensor != self.tensor else {}
            context = gcd(ranks // tensor // pipeline, self.context)
            data = ranks // tensor // pipeline // context
            shares = {"context": context, "expert": gcd(data * context, self.expert)}
            fitting = _format_changes(self, data, **shares, tensor=tensor, **one_d, pipeline=pipeline)
            raise Refusal(
                f"{named} needs {'' if self.data else 'a multiple of '}{self.ranks} ranks, but this job has {ranks}. "
                f"Set {fitting}, or start {self.ranks} ranks with plait.launch or torchrun."
            )
        return replace(self, data=data)


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def parse_bytes(size: int | str, key: str = "layout.device_memory") -> int | None:
    """Parses a size such as `24GiB`. It returns `None` for `all`, and names `key` if it refuses."""
    if size == "all":
        return None
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    number = float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ") if found else 0
    if number < 1024:  # a bare 80 is meant as gigabytes
        raise Refusal(f"{key} is {size!r}; it takes all, or a size with its unit, such as 24GiB.")
    return int(number)


def format_bytes(size: float) -> str:
    power = min(4, max(1, (int(size).bit_length() - 1) // 10))
    number = size / 1024**power
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {' KMGT'[power]}iB" if size else "0"


def tensor_mesh_shape(layout: Layout) -> tuple[int, int, int] | None:
    """Returns the depth, rows and columns of a 2D, 2.5D or 3D tensor-parallel mesh, or `None` if there is none."""
    if layout.tensor_mode == "1d" or layout.tensor == 1:
        return None
    side = next(side for side in count(1) if _tensor_mesh_size(layout, side) >= layout.tensor)
    return layout.tensor // side**2, side, side


def _tensor_mesh_size(layout: Layout, side: int) -> int:
    return side**2 * (side if layout.tensor_mode == "3d" else layout.tensor_depth)


def _check_count(option: Field[Any], value: Any) -> None:
    key, example = f"layout.{option.name}", option.metadata["example"]
    if value is None and option.default is None:
        return
    least = 0 if option.name == "tile_tokens" else 1
    if type(value) is not int or value < least:
        raise Refusal(f"{key} is {value!r}; it takes a whole number from {least}, such as {example}.")
    if value > MAX_RANKS and not option.name.endswith("_tokens"):
        raise Refusal(f"{key} is more than {MAX_RANKS:,}, which is the limit. It counts ranks.")


def _check_tensor_mesh(layout: Layout) -> None:
    mode, ranks, depth = layout.tensor_mode, layout.tensor, layout.tensor_depth
    if depth > 1 and mode != "2.5d":
        raise Refusal(
            f"layout.tensor_depth={depth} is for layout.tensor_mode=2.5d, not {mode}. Set that, or leave it out."
        )
    side = next(side for side in count(1) if _tensor_mesh_size(layout, side) >= ranks)
    if mode == "1d" or _tensor_mesh_size(layout, side) == ranks:
        return
    shape = {"2d": "a square of", "2.5d": f"q x q x {depth}", "3d": "a cube of"}[mode]
    fitting = [
        f"layout.tensor={_tensor_mesh_size(layout, near)}" for near in (side - 1, side) if near > 1 or near == side
    ]
    depths = [ranks // near**2 for near in range(isqrt(ranks), 1, -1) if ranks % near**2 == 0 and mode == "2.5d"]
    fitting += [f"layout.tensor_depth={other}" for other in depths[:1]]
    raise Refusal(
        f"layout.tensor_mode={mode} needs {shape} ranks, but layout.tensor={ranks}. Set {' or '.join(fitting)}; "
        "layout.tensor_mode=1d takes any number."
    )


def format_layout(layout: Layout) -> str:
    """Formats the fields that differ from their defaults, to paste into a command."""
    # These are chosen only for rows that need them, so to leave them out is to have them off.
    off = {key for key in ("recompute_attention", "offload_activations", "tile_tokens") if not getattr(layout, key)}
    return format_settings(
        {key: value for key, value in asdict(layout).items() if value != getattr(Layout, key) and key not in off}
    )


def suggest_fewer_stages(layout: Layout, most: int) -> str:
    """Formats settings that use as many ranks, with a pipeline of at most `most` stages."""
    pipeline = max(size for size in range(1, max(1, most) + 1) if layout.pipeline % size == 0)
    return _format_changes(layout, layout.data_ranks * layout.pipeline // pipeline, pipeline=pipeline)


def _format_changes(layout: Layout, data: int, **others: object) -> str:
    return format_settings(
        {"data": data} | {key: value for key, value in others.items() if value != getattr(layout, key)}
    )


def format_settings(values: dict[str, Any]) -> str:
    def as_text(value: Any) -> Any:
        return str(value).lower() if type(value) is bool else f"{value:g}" if isinstance(value, float) else value

    return shlex.join(f"layout.{key}={as_text(value)}" for key, value in values.items())
