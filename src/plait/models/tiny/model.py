"""Building a tiny model, with weights on which a fault shows and rounding doesn't."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
import transformers

from plait import compat, seeds
from plait.errors import first_line
from plait.models.structure import (
    count_parameters,
    drop_modules,
    dropped_modules,
    vocabulary_size,
)
from plait.models.tiny.config import NO_OVERRIDES, VOCABULARY, SizeOverrides, head_widths_to_try, shrink_config
from plait.models.tiny.depth import depths_to_try
from plait.models.tiny.towers import TOWER_SIZES
from plait.models.vision import get_vision, set_vision

_NOISE, _MAX_GAIN, _MAX_HALVINGS = 1e-6, 20, 4


class CannotShrink(Exception):
    """No shrunken config builds and runs. The message says how the smallest one has failed."""


class _Unsuited(Exception):
    pass


def make_tiny_model(model: Any, needs: Sequence[str] = ()) -> Any | None:
    """Like `shrink`, but return `None` if no shrunken config builds and runs."""
    try:
        return shrink(model, needs)
    except CannotShrink:
        return None


def shrink(
    model: Any, needs: Sequence[str] = (), seed: int = 0, sizes: SizeOverrides = NO_OVERRIDES, is_saved: bool = False
) -> Any:
    """Build the smallest tiny model that runs and has the modules named in `needs`, or raise `CannotShrink`.

    If it `is_saved`, its config must pass the checks of loading one, and gets the settings that loading derives.
    """
    failures, tower_sizes = [], TOWER_SIZES if model.config.sub_configs else TOWER_SIZES[:1]
    unsuited: list[int | None] = []
    with silence_transformers(), seeds.keyed(seed, "twin"):
        for towers, head_width, layers in product(tower_sizes, head_widths_to_try(model), depths_to_try(model, needs)):
            if head_width in unsuited:
                continue
            try:
                config = shrink_config(model, head_width, layers, towers, sizes)
                config = type(config).from_dict(config.to_dict()) if is_saved else config
                return _build(model, config, needs, sizes)
            except _Unsuited:
                unsuited.append(head_width)
                failures.append("its widths don't suit")
            except Exception as error:  # a config whose sizes don't fit together fails in any number of ways
                failures.append(f"{type(error).__name__}: {first_line(error).rstrip('.')}")
                if "pixel_values" in failures[-1]:  # it asks for an image, at any size
                    break
    raise CannotShrink(failures[0])


def _build(model: Any, config: Any, needs: Sequence[str], sizes: SizeOverrides) -> Any:
    with torch.device("meta"):
        on_meta = compat.construct(type(model), copy.deepcopy(config), torch.float32)
    for name in needs:
        on_meta.get_submodule(name)
    if not sizes.suits(on_meta):
        raise _Unsuited
    if count_parameters(on_meta) > sizes.most_parameters:
        raise MemoryError(f"it still has {count_parameters(on_meta):,} parameters")
    tiny_model = compat.construct(type(model), config, torch.float32).eval()
    drop_modules(tiny_model, dropped_modules(model))
    set_vision(tiny_model, get_vision(model))
    classes = {*map(type, tiny_model.modules())}
    perturb(tiny_model.parameters())
    _limit_sensitivity(tiny_model)
    if {*map(type, tiny_model.modules())} != classes:
        raise TypeError("on short rows it swaps its modules for others")
    return tiny_model


@torch.no_grad()
def _limit_sensitivity(tiny_model: Any) -> None:
    """Halve the weights while they magnify noise. Sharp attention can make rounding look like a fault."""
    weights = [parameter for parameter in tiny_model.parameters() if parameter.is_floating_point()]
    run = partial(tiny_model, input_ids=torch.arange(3, 12)[None], use_cache=False)
    for _ in range(_MAX_HALVINGS):
        before = run()[0]
        for weight in weights:
            weight.addcmul_(weight, torch.randn_like(weight), value=_NOISE)
        if not (run()[0] - before).abs().max() > _MAX_GAIN * _NOISE * before.abs().max():
            return
        for weight in weights:
            weight.mul_(0.5)


def random_tokens(tiny_model: Any, shape: Sequence[int]) -> torch.Tensor:
    """Draw ordinary tokens: none that is special, and none of those that some embeddings have beyond the head's."""
    return torch.randint(3, min(vocabulary_size(tiny_model), VOCABULARY) - 1, tuple(shape))


@torch.no_grad()
def perturb(parameters: Iterable[torch.Tensor]) -> None:
    """Add noise to parameters. Biases, gates and adapters that start at zero would hide any fault behind them."""
    for parameter in parameters:
        if parameter.is_floating_point():
            spread = max(parameter.shape[-2:]) ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=spread)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Silence transformers about a model that isn't the user's, such as the tiny model."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
