"""The tiny model: the user's model with its config shrunk, which keeps its awkward traits. Every probe runs on it.

It keeps the class, the tying, the head counts and one block of each kind. Widths, the vocabulary and the experts
shrink, and so does every length at which behaviour changes, so that short samples cross windows and thresholds.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd
from typing import Any

import torch
import transformers
from torch import nn

from plait import compat, seeds
from plait.errors import first_line
from plait.models.structure import (
    count_parameters,
    drop_modules,
    dropped_modules,
    find_blocks,
    find_layers,
    vocabulary_size,
)

VOCABULARY = 97
POSITIONS = 48
ROTARY_THRESHOLD = 16
CHUNK = 8
_MAX_PARAMETERS = 40_000_000
_NOISE, _MAX_GAIN, _MAX_HALVINGS = 1e-6, 20, 4

# Config keys by meaning. They are the only knowledge of model families here.
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|decoder_layers|num_decoder_layers|num_blocks"
_WIDTH = (
    r"(\w+_)?(hidden_size|head_dim|head_size|d_head|headdim|embed(ding)?_(dim|size))|hidden_size_\w+|d_model|n_embd"
    r"|dim_head|emb_dim|rotary_dim|kv_channels|\w+_lora_rank|lru_width|word_embed_proj_dim|mamba_d_ssm|mrope_section"
)
VOCABULARY_KEYS = r"(\w+_)?vocab_size(_\w+)?|\w+_group_vocab"
POSITION_KEYS = r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions"
WINDOW_KEYS = r"(\w+_)?window(_size|_len)?|local_attention"
EXPERT_KEYS = r"(\w+_)?(num|n)_(local_|routed_)?experts"
CHOSEN_EXPERT_KEYS = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
EXPERT_GROUP_KEYS = r"n_group|num_expert_group"
_LIMITS = {
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|n_inner|dff|dim_ff|d_inner|feed_forward_size": 24,
    r"unpadded_vocab_size": VOCABULARY - 1,
    VOCABULARY_KEYS: VOCABULARY,
    POSITION_KEYS: POSITIONS,
    r"original_max_position_embeddings": ROTARY_THRESHOLD,
    rf"{WINDOW_KEYS}|floor_scale|log_scaling_n_floor|index_topk": 6,
    r"(\w+_)?chunk_size|indexer_budget": CHUNK,
    rf"{EXPERT_KEYS}|zero_expert_num": 8,
    rf"{CHOSEN_EXPERT_KEYS}|{EXPERT_GROUP_KEYS}": 2,
    r"topk_group": 1,
    r"(\w+_)?(state_size|d_state)": 8,
}
_FREE_WIDTHS = next(iter(_LIMITS))


@dataclass(frozen=True)
class SizeOverrides:
    """Makes some sizes of a tiny model shrink less, or not at all."""

    of: Callable[[str, Any], Any] = lambda key, value: None
    """Maps a key of the language model's config and its value to the tiny value, or to `None` to shrink it as usual."""
    most_parameters: int = _MAX_PARAMETERS


_NO_OVERRIDES = SizeOverrides()


class CannotShrink(Exception):
    """No shrunken config builds and runs. The message says how the smallest one has failed."""


def make_tiny_model(model: Any, needs: Sequence[str] = ()) -> Any | None:
    """Like `shrink`, but return `None` if no shrunken config builds and runs."""
    try:
        return shrink(model, needs)
    except CannotShrink:
        return None


def shrink(model: Any, needs: Sequence[str] = (), seed: int = 0, sizes: SizeOverrides = _NO_OVERRIDES) -> Any:
    """Build the smallest tiny model that runs and has the modules named in `needs`, or raise `CannotShrink`."""
    failures = []
    with silence_transformers(), seeds.keyed(seed, "twin"):
        for head_width, layers in product(_head_widths(model), _depths(model, needs)):
            try:
                config = copy.deepcopy(model.config)
                _shrink(config, head_width, layers, _depth(model), sizes)
                tiny_model = _build(type(model), config, needs, sizes.most_parameters)
                drop_modules(tiny_model, dropped_modules(model))
                return tiny_model
            except Exception as error:  # a config whose sizes don't fit together fails in any number of ways
                failures.append(f"{type(error).__name__}: {first_line(error).rstrip('.')}")
    raise CannotShrink(failures[0])


def _build(model_class: type, config: Any, needs: Sequence[str], most_parameters: int) -> Any:
    with torch.device("meta"):
        on_meta = compat.construct(model_class, copy.deepcopy(config), torch.float32)
    for name in needs:
        on_meta.get_submodule(name)
    if count_parameters(on_meta) > most_parameters:
        raise MemoryError(f"it still has {count_parameters(on_meta):,} parameters")
    tiny_model = compat.construct(model_class, config, torch.float32).eval()
    perturb(tiny_model.parameters())
    _limit_sensitivity(tiny_model)
    if {*map(type, tiny_model.modules())} != {*map(type, on_meta.modules())}:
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


def _head_widths(model: Any) -> list[int | None]:
    """List the head widths to try in turn. All heads are kept, so where there are many they must be narrower."""
    heads = _setting(model.config.get_text_config(decoder=True), "num_attention_heads")
    return [4, 8, 32, None] if isinstance(heads, int) and heads > 32 else [8, 32, 4, None]


def _depth(model: Any) -> int | None:
    """Return the decoder's depth. `num_hidden_layers` may count an encoder's layers, or parts of blocks."""
    config, blocks = model.config.get_text_config(decoder=True), len(find_layers(model))
    is_stated = any(re.fullmatch(_DEPTH, key) and value == blocks for key, value in vars(config).items())
    return blocks if is_stated else getattr(config, "num_hidden_layers", None)


def _depths(model: Any, needs: Sequence[str]) -> list[int | None]:
    """List the depths to try, the smallest first. `None` stands for the model's own."""
    if (representative := _representative_depth(model, _depth(model))) is None:
        return [None]
    numbers = [int(found[1]) for name in needs if (found := re.search(r"\.(\d+)(\.|$)", name))]
    return [min(_depth(model) or 0, max([representative, *(number + 1 for number in numbers)])), None]


def _representative_depth(model: Any, depth: int | None) -> int | None:
    """Return the fewest leading layers that include one of each kind."""
    if not isinstance(depth, int):
        return None
    config = model.config.get_text_config(decoder=True)
    columns = [value for value in vars(config).values() if isinstance(value, list | tuple) and len(value) == depth]
    columns = [column for column in columns if list(column) != [*range(depth)]]  # as in "the layers with experts"
    blocks = [model.get_submodule(name) for name in find_blocks(model)]
    if len(blocks) == depth:
        columns.append([[type(module) for module in block.modules()] for block in blocks])
        columns.append([[parameter.shape for parameter in block.parameters()] for block in blocks])
    kinds = [repr([column[layer] for column in columns]) for layer in range(depth)]
    return min(depth, max(2, 1 + max(map(kinds.index, kinds), default=0)))


def _shrink(
    config: Any, head_width: int | None, layers: int | None, depth: int | None, sizes: SizeOverrides, divisor: int = 0
) -> None:
    settings = vars(config)
    divisor = divisor or _width_divisor(config, head_width)
    per_layer = config.to_dict().get("per_layer_config") or {}
    for key, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            has_own_width = _setting(value, "num_attention_heads") is not None
            own_depth = getattr(value, "num_hidden_layers", None)
            own_layers = layers if own_depth == depth else 1 if layers else None
            is_tower = has_own_width and value is not config.get_text_config(decoder=True)
            _shrink(
                value,
                head_width,
                own_layers,
                own_depth,
                _NO_OVERRIDES if is_tower else sizes,
                0 if has_own_width else divisor,
            )
        elif layers and re.fullmatch(_DEPTH, key) and value == depth:
            settings[key] = layers
        elif layers and isinstance(value, list | tuple) and len(value) == depth:
            settings[key] = _shrunken(key, value[:layers], divisor, sizes)
        else:
            settings[key] = _shrunken(key, value, divisor, sizes)
    if per_layer:
        kept = {int(layer): own for layer, own in per_layer.items() if not layers or int(layer) < layers}
        config.per_layer_config = {layer: _shrunken("", own, divisor, sizes) for layer, own in kept.items()}


def _setting(config: Any, key: str) -> Any:
    """Return the value for the whole model, which a config with per-layer values won't give as an attribute."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def _shrunken(key: str, value: Any, divisor: int, sizes: SizeOverrides) -> Any:
    if (own := sizes.of(key, value)) is not None:
        return own
    if isinstance(value, dict):
        return {name: _shrunken(str(name), inner, divisor, sizes) for name, inner in value.items()}
    if key in ("short_factor", "long_factor"):
        return value[: max(1, len(value) // divisor)]
    if isinstance(value, list | tuple):
        return type(value)(_shrunken(key, inner, divisor, sizes) for inner in value)
    if type(value) is not int:
        return value
    if re.fullmatch(r"\w+_(token_id|token_index)|(pad|mask)_index", key):
        return value if value < VOCABULARY else VOCABULARY - 1
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, key):
            return min(value, limit)
    return max(1, value // divisor) if value > 0 and re.fullmatch(_WIDTH, key) else value


def _width_divisor(config: Any, head_width: int | None) -> int:
    """Find a common divisor of all widths, so that they still fit together and a head stays about `head_width` wide."""
    hidden = _setting(config, "hidden_size")
    if head_width is None or not isinstance(hidden, int):
        return 1
    heads = _setting(config, "num_attention_heads")
    widths = [
        value // 2 if re.search("head|rotary", key) else value  # rotary tables pair a head's numbers up
        for key, value in vars(config).items()
        if type(value) is int and re.fullmatch(_WIDTH, key) and not re.fullmatch(_FREE_WIDTHS, key)
    ]
    per_head = _setting(config, "head_dim")
    if not per_head:
        per_head = hidden // heads if isinstance(heads, int) and heads else hidden // 8
        widths.append(per_head // 2)
    common = gcd(*widths)
    return max(size for size in range(1, max(1, per_head // head_width) + 1) if common % size == 0)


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


@contextmanager
def short_chunks(model: nn.Module) -> Iterator[None]:
    """Shorten the chunks of recurrent layers whose chunk size is a function's default, which no config reaches.

    At 64 tokens no sample of a tiny model would cross a chunk's end, and each would cost as much as a whole chunk. The
    patch holds for all models of the same code, so only tiny models may run inside.
    """
    modules = filter(None, map(inspect.getmodule, {*map(type, model.modules())}))
    originals = {
        (module, name): own for module in modules for name, own in vars(module).items() if _has_default_chunks(own)
    }
    try:
        for (module, name), function in originals.items():
            setattr(module, name, _shortened(function))
        yield
    finally:
        for (module, name), function in originals.items():
            setattr(module, name, function)


def _signature(function: Any) -> inspect.Signature:
    """transformers wraps a function in a module if a hub's kernel may take its place."""
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def _has_default_chunks(value: Any) -> bool:
    if not (inspect.isfunction(value) or isinstance(value, nn.Module)):
        return False
    parameter = _signature(value).parameters.get("chunk_size")
    return parameter is not None and type(parameter.default) is int


def _shortened(function: Callable[..., Any]) -> Callable[..., Any]:
    position = list(_signature(function).parameters).index("chunk_size")

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **({"chunk_size": CHUNK} if len(args) <= position else {}) | kwargs)

    return call
