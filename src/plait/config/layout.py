"""How many ranks lie on each axis, and the memory options."""

import re
import shlex
from dataclasses import asdict, dataclass, replace
from itertools import count
from math import gcd, isqrt
from numbers import Real
from typing import Any, Self

from plait.errors import Refusal

TENSOR_MODES = ("1d", "2d", "2.5d", "3d")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
OFFLOADS = ("none", "optimizer", "parameters", "auto")
MAX_RANKS = 2**20
"""On one axis."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where numbers live. No field changes what they are. A field left at `None` is chosen by rule.

    Args:
        data: data-parallel ranks in all; by default the ranks left over.
        zero: 0 shards nothing, 1 the optimizer state, 2 gradients too, 3 parameters too.
        replicas: the data ranks form this many groups, each sharding within itself.
        tensor: ranks that split each layer between them.
        tensor_mode: `1d`; or `2d`, `2.5d` or `3d`, which arrange them in a grid that splits activations too.
        tensor_depth: the layers of a `2.5d` grid.
        sequence_parallel: in `1d`, the tensor ranks also split norms and residuals, along the sequence.
        pipeline: ranks that each run some of the blocks, one after the other.
        pipeline_schedule: `gpipe`, `1f1b`, `interleaved` or `zero-bubble`.
        recompute: the share of blocks whose activations are recomputed in backward, 0 to 1.
        offload: `optimizer` keeps master weights, gradients and optimizer state on the host; `parameters` also sends
            each block's weights to the device only for its use; `auto` keeps on the device as much as fits.
        device_memory: what a rank may use of its device, such as `"24GiB"`, for all that is chosen.
        micro_batch_tokens: most tokens in one forward pass; a longer row goes alone.
    """

    data: int | None = None
    zero: int | None = None
    replicas: int = 1
    tensor: int = 1
    tensor_mode: str = "1d"
    tensor_depth: int = 1
    sequence_parallel: bool = False
    pipeline: int = 1
    pipeline_schedule: str = "1f1b"
    recompute: float | None = None
    offload: str = "none"
    device_memory: int | str = "all"
    micro_batch_tokens: int | None = None

    def __post_init__(self) -> None:
        examples = {"data": 2, "replicas": 1, "tensor": 2, "tensor_depth": 2, "pipeline": 2, "micro_batch_tokens": 2048}
        for key, example in examples.items():
            value = getattr(self, key)
            chosen = value is None and getattr(Layout, key) is None
            if not chosen and (type(value) is not int or value < 1):
                raise Refusal(f"layout.{key} is {value!r}; it takes a whole number from 1, such as {example}.")
            if not chosen and value > MAX_RANKS and key != "micro_batch_tokens":
                raise Refusal(f"layout.{key} is more than {MAX_RANKS:,}, which is the limit. It counts ranks.")
        if self.zero is not None and (type(self.zero) is not int or not 0 <= self.zero <= 3):
            raise Refusal(f"layout.zero is {self.zero!r}; it takes 0, 1, 2 or 3.")
        if type(self.sequence_parallel) is not bool:
            raise Refusal(f"layout.sequence_parallel is {self.sequence_parallel!r}; it takes true or false.")
        for key, names in (("tensor_mode", TENSOR_MODES), ("pipeline_schedule", SCHEDULES), ("offload", OFFLOADS)):
            if getattr(self, key) not in names:
                raise Refusal(f"layout.{key} is {getattr(self, key)!r}; it takes one of {', '.join(names)}.")
        _check_grid(self)
        parse_bytes(self.device_memory)
        share = self.recompute
        if share is not None and not (isinstance(share, Real) and 0 <= share <= 1):
            raise Refusal(f"layout.recompute is {share!r}; it takes a share from 0 to 1, such as 0.5.")
        if self.data is not None and self.data % self.replicas:
            divisors = ", ".join(str(size) for size in range(1, self.data + 1) if self.data % size == 0)
            raise Refusal(
                f"layout.replicas={self.replicas} doesn't divide the {self.data} data ranks. "
                f"Set layout.replicas to one of {divisors}."
            )

    @property
    def ranks(self) -> int:
        """The ranks that this layout names; the fewest that it can run on, if `data` is left open."""
        return self.data_ranks * self.tensor * self.pipeline

    @property
    def data_ranks(self) -> int:
        return self.data or self.replicas

    def on(self, ranks: int) -> Self:
        """This layout on a job of `ranks` ranks."""
        data, left_over = divmod(ranks, self.tensor * self.pipeline)
        if left_over or self.data not in (None, data):
            axes = {key: getattr(self, key) for key in ("tensor", "pipeline") if getattr(self, key) > 1}
            named = _settings({"data": self.data} | axes if self.data else axes)
            tensor = gcd(ranks, self.tensor)
            pipeline = gcd(ranks // tensor, self.pipeline)
            line = {"tensor_mode": "1d", "tensor_depth": 1} if tensor != self.tensor else {}
            fitting = _changed(self, ranks // tensor // pipeline, tensor=tensor, **line, pipeline=pipeline)
            raise Refusal(
                f"{named} needs {'' if self.data else 'a multiple of '}{self.ranks} ranks, but this job has {ranks}. "
                f"Set {fitting}, or start {self.ranks} ranks with plait.launch or torchrun."
            )
        return replace(self, data=data)


def parse_bytes(size: int | str, key: str = "layout.device_memory") -> int | None:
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
    """The depth, rows and columns of the tensor ranks; `None` in 1D, and for a single rank."""
    if layout.tensor_mode == "1d" or layout.tensor == 1:
        return None
    side = next(side for side in count(1) if _grid_ranks(layout, side) >= layout.tensor)
    return layout.tensor // side**2, side, side


def _grid_ranks(layout: Layout, side: int) -> int:
    return side**2 * (side if layout.tensor_mode == "3d" else layout.tensor_depth)


def _check_grid(layout: Layout) -> None:
    mode, ranks, depth = layout.tensor_mode, layout.tensor, layout.tensor_depth
    if depth > 1 and mode != "2.5d":
        raise Refusal(
            f"layout.tensor_depth={depth} is for layout.tensor_mode=2.5d, not {mode}. Set that, or leave it out."
        )
    side = next(side for side in count(1) if _grid_ranks(layout, side) >= ranks)
    if mode == "1d" or _grid_ranks(layout, side) == ranks:
        return
    shape = {"2d": "a square of", "2.5d": f"q x q x {depth}", "3d": "a cube of"}[mode]
    fitting = [f"layout.tensor={_grid_ranks(layout, near)}" for near in (side - 1, side) if near > 1 or near == side]
    depths = [ranks // near**2 for near in range(isqrt(ranks), 1, -1) if ranks % near**2 == 0 and mode == "2.5d"]
    fitting += [f"layout.tensor_depth={other}" for other in depths[:1]]
    raise Refusal(
        f"layout.tensor_mode={mode} needs {shape} ranks, but layout.tensor={ranks}. Set {' or '.join(fitting)}; "
        "layout.tensor_mode=1d takes any number."
    )


def format_layout(layout: Layout) -> str:
    """Those that differ from the defaults, to paste into a command."""
    return _settings({key: value for key, value in asdict(layout).items() if value != getattr(Layout, key)})


def suggest_fewer_stages(layout: Layout, most: int) -> str:
    """Settings for as many ranks, with a pipeline of at most `most`."""
    pipeline = max(size for size in range(1, max(1, most) + 1) if layout.pipeline % size == 0)
    return _changed(layout, layout.data_ranks * layout.pipeline // pipeline, pipeline=pipeline)


def _changed(layout: Layout, data: int, **others: object) -> str:
    return _settings({"data": data} | {key: value for key, value in others.items() if value != getattr(layout, key)})


def _settings(values: dict[str, Any]) -> str:
    def typed(value: Any) -> Any:
        return "true" if value is True else f"{value:g}" if isinstance(value, float) else value

    return shlex.join(f"layout.{key}={typed(value)}" for key, value in values.items())
