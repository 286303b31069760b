"""The key under which a probe's result is cached: a hash of everything that the probe reads.

A stale hit would train with wrong numbers, so a model that runs a user's own code gets no key.
"""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.generic import GeneralInterface

import plait
from plait import compat, fast_paths
from plait.config.layout import Layout
from plait.kernels.recurrent.intercept import bypasses_dispatchers
from plait.models.structure import tensors_with_names
from plait.models.vision import Vision
from plait.plan.edits import Replace
from plait.plan.plan import Plan, edits

_KNOWN_PACKAGES = {"huggingface_hub", "kernels", "safetensors", "typing_extensions", *sys.stdlib_module_names}
"""Besides plait, torch and transformers. Code from anywhere else may depend on state that no key holds."""
_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_SHARED_CODE = (
    "torch.nn.functional",
    "transformers.activations",
    "transformers.cache_utils",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "transformers.integrations.moe",
    "transformers.modeling_rope_utils",
    "transformers.pytorch_utils",
)
"""Models call into these, and kernel libraries patch them."""
_PLAIN_TYPES = (bool, int, float, str, list, tuple, set, dict)
_ADDED_ON_FIRST_USE = {"smart_apply"}
_UNREAD_LAYOUT_FIELDS = {
    "data",
    "zero",
    "replicas",
    "offload",
    "device_memory",
    "micro_batch_tokens",
    "recompute",
    "recompute_attention",
    "offload_activations",
}
"""The probe runs one data rank on rows of its own, and reads what is recomputed from the plan."""
_UNREAD_ATTRIBUTES = {"name_or_path", "_name_or_path", "_commit_hash"}
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


class _NoKey(Exception):
    pass


# Hashed on import, because the files may change on disk while this process runs the old code.
_PLAIT_SOURCE = hashlib.sha256(
    b"\0".join(map(Path.read_bytes, sorted(Path(plait.__file__).parent.rglob("*.py"))))
).hexdigest()


def cache_key(model: Any, plan: Plan, layout: Layout, candidates: object) -> str | None:
    """Return `None` for a model with hooks, patches or code of its own, and for a plan with a user's function.

    `candidates` are the options that the probe chooses from.
    """
    if not isinstance(model, transformers.PreTrainedModel) or compat.has_global_hooks():
        return None
    axes = {key: value for key, value in asdict(layout).items() if key not in _UNREAD_LAYOUT_FIELDS}
    axes["expert"] = layout.expert > 1  # two ranks stand for any number
    axes["tile_tokens"] = bool(layout.tile_tokens)  # and one size for any
    try:
        parts = [*_plan(plan), _config(model.config), *_module_tree(model), *_code(model)]
    except (_NoKey, OSError):
        return None
    return hashlib.sha256(repr([_environment(), candidates, axes, parts]).encode()).hexdigest()


def _environment() -> list[Any]:
    return [
        _PLAIT_SOURCE,
        torch.__version__,
        transformers.__version__,
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        [path for path in fast_paths.FastPath if not fast_paths.is_allowed(path)],
    ]


def _plan(plan: Plan) -> Iterator[Any]:
    by_user = edits(plan, by_user=True)
    if any(isinstance(edit, Replace) for _, edit in by_user):
        raise _NoKey
    yield by_user
    for name, edit in edits(plan):
        yield name, _describe(edit.factory) if isinstance(edit, Replace) else edit


def _config(config: Any) -> Any:
    """The tiny model is built from the config, so every value in it must be plain data."""
    return _describe(type(config)), _describe(vars(config), strict=True)


def _module_tree(model: nn.Module) -> Iterator[Any]:
    for name, module in model.named_modules():
        if has_own_behaviour(module):
            raise _NoKey
        attributes = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
        yield name, _describe(type(module)), _describe(attributes)
    for tensor, names in tensors_with_names(model).items():
        yield names, tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _code(model: Any) -> Iterator[Any]:
    """Name the function behind each method, global and registry entry that the model may call, to show any patch."""
    classes = {base for each in (model.config, *model.modules()) for base in type(each).__mro__[:-1]}
    names = sorted({each.__module__ for each in classes if each.__module__.startswith("transformers.models.")})
    modules = [import_module(name) for name in (*names, *_SHARED_CODE)]
    for module in modules:
        yield module.__name__, _functions(vars(module))
        classes |= {
            each for each in filter(inspect.isclass, vars(module).values()) if each.__module__ == module.__name__
        }
    for each in sorted(classes, key=_describe):
        data = {name: value for name, value in vars(each).items() if type(value) in _PLAIN_TYPES and name[:2] != "__"}
        yield _describe(each), _functions(vars(each)), _describe(data)
    # An editable install changes without a new version.
    files = [*sorted(Path(transformers.__file__).parent.glob("*.py")), *map(Path, map(inspect.getfile, modules))]
    yield [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]


def _functions(namespace: Mapping[str, Any]) -> list[Any]:
    found = []
    for name, value in sorted(namespace.items()):
        if isinstance(value, GeneralInterface) or (type(value) is dict and name[:2] != "__"):
            found.append((name, [(key, _describe(each)) for key, each in value.items() if callable(each)]))
        elif (
            callable(function := getattr(value, "__func__", getattr(value, "fget", value)))
            and name not in _ADDED_ON_FIRST_USE
        ):
            found.append((name, _describe(function)))
    return found


def _describe(value: Any, strict: bool = False) -> Any:
    """Turn a value into data whose `repr` is the same in every process. Unless `strict`, an object is its type."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return value
    if isinstance(value, list | tuple):
        return [_describe(each, strict) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(each, strict)) for each in value)
    if isinstance(value, dict):
        kept = (key for key in value if key not in _UNREAD_ATTRIBUTES)
        return sorted((repr(_describe(key, strict)), _describe(value[key], strict)) for key in kept)
    if isinstance(value, Vision):
        return _describe(asdict(value))
    if strict:
        if isinstance(value, transformers.PreTrainedConfig):
            return _config(value)
        raise _NoKey
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return _describe(value.__func__)
    if inspect.isfunction(value):
        # `functools.wraps` copies a function's name, but not its globals or its code.
        name = _qualified_name(value.__globals__.get("__name__", ""), value.__code__.co_qualname)
        return name, _describe(getattr(value, "__wrapped__", None))
    if inspect.isbuiltin(value):
        return value.__name__
    kind = value if isinstance(value, type) else type(value)
    return _qualified_name(kind.__module__, kind.__qualname__)


def _qualified_name(module: str, name: str) -> str:
    if not _is_known(module.partition(".")[0]):
        raise _NoKey
    return f"{module}.{name}"


def _is_known(package: str) -> bool:
    """A user's own file may be called `kernels.py` or `code.py`, so a name isn't enough."""
    if package in ("plait", "torch", "transformers", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in _KNOWN_PACKAGES and file.startswith(tuple(_INSTALLED))


def has_own_behaviour(module: Any) -> bool:
    """Return whether a module has a hook, a `forward` or a kernel that its class doesn't give it."""
    return compat.has_hooks(module) or "forward" in vars(module) or bypasses_dispatchers(module)
