"""The two models of a check: the user's at its full size without weights, and the tiny copy that is trained."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig

from plait import compat, seeds
from plait.config.layout import Layout
from plait.config.lora import Lora
from plait.config.recipe import TokenizerSection
from plait.errors import Refusal, first_line
from plait.models.adapter_layout import to_peft
from plait.models.adapters import ADAPTER_WEIGHTS, KEY_PREFIX, Adapters, read_config
from plait.models.config import all_configs
from plait.models.dora import row_norms
from plait.models.experts import fewest_experts, find_experts, stacked_tensors
from plait.models.lora_layers import MAGNITUDES, TOKEN_ROWS, lora_names
from plait.models.precision import kept_in_fp32
from plait.models.structure import dropped_modules, find_blocks, find_layers, map_tensors, vocabulary_size
from plait.models.tiny import CannotShrink, SizeOverrides, expert_overrides, perturb, shrink
from plait.models.tiny.depth import depths_to_try
from plait.models.vision import Vision, get_vision
from plait.models.wrappers import auto_class, text_model
from plait.names import enclosing, is_inside, parent
from plait.parallel.pipeline.partition import balanced_split_points, split_point_indices
from plait.plan.edits import Edits, Replace, Split, SplitPoint, Whole
from plait.plan.plan import Plan, edits, filter_user_edits, of_kind, set_tp_regions
from plait.resolve.memory.workload import Workload
from plait.resolve.model import ModelSpec
from plait.resolve.plan import validate_edits
from plait.resolve.probe.last_layer import are_alike
from plait.resolve.probe.probe import ProbeResult, find_altered_module, required_modules
from plait.resolve.resolve import DeviceSpec
from plait.tools.check.config import CheckConfig
from plait.tools.check.images import TextOnly
from plait.tools.check.quantized import QuantizedBase, sizes_in_blocks
from plait.tools.dry_run import DryRun, make_resolver
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.param_groups import Names, trained_names

T = TypeVar("T")

SHORT_MICRO_BATCH = 32
"""With so few tokens each rank adds up several micro-batches, and yet rows share one."""


class FullModel:
    """The user's model without weights, resolved as `plait train` would resolve it. Only rank 0 has it."""

    def __init__(
        self, config: CheckConfig, objective: ObjectiveFactory | None, device: DeviceSpec, memory: int
    ) -> None:
        self.dry_run = DryRun(config.recipe, objective) if config.recipe and objective else None
        self.workload = self.dry_run.workload if self.dry_run else Workload()
        spec = self.dry_run.spec if self.dry_run else ModelSpec(_with_placeholder_values(config.model))
        lora = None if config.lora is None else Lora.of(config.lora)
        moves_bias = bool(config.moe_router_bias_update_rate)
        spec = replace(spec, lora=lora, quantize=config.quantize, freeze=config.freeze, moves_router_bias=moves_bias)
        spec = replace(spec, images=_wants_images(config, self.dry_run), train_vision=config.train_vision)
        self._resolver = make_resolver(spec, self.workload, device)
        if self.dry_run:
            self.dry_run.check_groups(self._resolver.source)
        self.model, self.ref = self._resolver.hf_model, self._resolver.source.origin
        self.stock_class = type(self._resolver.source.whole_model)
        self._memory = memory
        self.train_vision = config.train_vision
        self.guesses_images = spec.images is None and get_vision(self.model) is not None
        """Whether it takes images, and nothing says if the run has any."""
        self.layout = self.trying_images(lambda: self.choose_layout(config.layout))
        """The layout of the real run."""
        self.adapters, self.quantization = self._resolver.source.adapters, self._resolver.source.quantization
        # Only the weights would show which special tokens are untrained, so assume that an edited tokenizer has one.
        edits_tokenizer = config.recipe is not None and config.recipe.tokenizer != TokenizerSection()
        if self.adapters and not self.adapters.rows and lora and lora.train_tokens is None and edits_tokenizer:
            self.adapters = self.adapters.with_rows(self.model, [0])

    def trying_images(self, work: Callable[[], T]) -> T:
        """As in an engine, a refusal isn't final if nobody has asked for images."""
        try:
            return work()
        except Refusal as refusal:
            if self.guesses_images:
                raise TextOnly(str(refusal)) from None
            raise

    def trained_names(self) -> Names:
        return trained_names(self._resolver.source)

    def choose_layout(self, wanted: Layout) -> Layout:
        return self._resolver.choose_layout(wanted, self._memory)

    def probe(self, plan: Plan, layout: Layout) -> tuple[ProbeResult, Refusal | None]:
        """Probe afresh. A refusal of the user's edits is returned, since the check runs them to locate the fault."""
        user_edits = edits(plan, by_user=True)
        self._resolver.refuse_offload_without_recompute(plan, layout)
        points = [name for name, _ in of_kind(user_edits, SplitPoint)]
        split_point_indices(points or balanced_split_points(self.model, self.layout), self.model, self.layout)
        validate_edits(self._resolver.source, plan, layout, allow_missing_syncs=True)
        try:
            return self._resolver.probe(plan, layout, use_cache=False), None
        except Refusal as objection:
            if not user_edits:
                raise
            return self._resolver.probe(filter_user_edits(plan, Replace | Whole), layout, use_cache=False), objection

    def required_modules(self, plan: Plan, layout: Layout, user_edits: Edits) -> list[str]:
        """The tiny model needs a block for each stage, and the first block frozen, adapted or edited in each way."""
        model = self.model
        stages = layout.pipeline * (2 if layout.pipeline_schedule == "interleaved" else 1)
        marked = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        marked += [f"{name}.lora" for name in (self.adapters.weights if self.adapters else ())]
        marked += [f"{name}.{edit}" for name, edit in user_edits]
        firsts: dict[frozenset[str], str] = {}
        for block in find_blocks(model):
            firsts.setdefault(frozenset(name.removeprefix(block) for name in marked if is_inside(name, block)), block)
        points = [name for name, _ in of_kind(user_edits, SplitPoint)]
        return [*required_modules(model, plan, layout), *find_layers(model)[:stages], *firsts.values(), *points]

    def final_layer(self, needs: list[str], result: ProbeResult) -> list[str]:
        """If the last layer skips prompts, name one of its kind with which a tiny model that has `needs` can end."""
        if not result.only_at_targets:
            return []
        model, layers = self.model, find_layers(self.model)
        depth = min(depths_to_try(model, needs)[0] or len(layers), len(layers))
        last = model.get_submodule(layers[-1])
        return [name for name in layers[depth - 1 :] if are_alike(model.get_submodule(name), last)][:1]

    def shrink(self, needs: list[str], layout: Layout) -> Any:
        """The tiny model's experts lie on the ranks of `layout` as evenly, or unevenly, as the real ones will."""
        sizes = SizeOverrides()
        if layout.expert > 1:
            sizes = expert_overrides(fewest_experts(self.model), self.layout.expert, layout.expert)
        return make_first_check_model(
            self.model, needs, sizes_in_blocks(self.model, self.quantization, layout.tensor, sizes)
        )

    @property
    def stored_quantization(self) -> Any | None:
        """The settings in the config of a model that is stored in bitsandbytes' format."""
        if self.ref is None or self.ref.quant_method() != "bitsandbytes":
            return None
        return next(
            filter(None, (vars(own).get("quantization_config") for own in all_configs(self.ref.stored_config())))
        )

    def sharded_fraction(self, plan: Plan, result: ProbeResult) -> float:
        """Return the fraction of the blocks' matrices, by size, that tensor parallel shards."""
        set_tp_regions(plan, result.tensor.regions)
        return self._fraction({f"{name}.{edit.tensor}" for name, edit in of_kind(edits(plan), Split)})

    def expert_fraction(self) -> float:
        """Return the same for expert parallel."""
        found = find_experts(self.model)
        return self._fraction({f"{name}.{own}" for name in found for own in stacked_tensors(found[name])})

    def _fraction(self, sharded: set[str]) -> float:
        blocks = find_layers(self.model)
        sizes = {
            name: parameter.numel()
            for name, parameter in self.model.named_parameters()
            if parameter.ndim > 1 and enclosing(name, blocks)
        }
        return sum(sizes[name] for name in sharded & sizes.keys()) / max(1, sum(sizes.values()))


def _wants_images(config: CheckConfig, dry_run: DryRun | None) -> bool | None:
    if config.images is not None:
        return config.images
    if config.train_vision:
        return True
    return dry_run.inputs.has_images if dry_run and dry_run.inputs.samples else None


def _with_placeholder_values(model: Any) -> Any:
    """A model that comes built must have values to be opened. These take no memory, and are never read."""
    map_tensors(model, lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
    return model


_DROPOUT_KEYS = r"drop|jitter"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TinyModel:
    """It has no dropout and an adapter that isn't zero, and it lies in a folder if the user's model does.

    A wrapper is whole, with its towers, as a published one is.
    """

    model: Any
    """Its folder, or the model itself."""
    trust_remote_code: bool
    adapter: Path | None
    frozen: list[str]
    unsaved: str | None = None
    """Why it has no folder, although the model has one."""
    needs_image: bool = False
    """Whether it is a wrapper whose own forward needs an image, so that text goes to the language model inside."""
    is_adapter_exported: bool = False
    """Whether peft loads the adapter as it would for a user."""
    router_biases: dict[str, int] = field(default_factory=dict)
    """The biases that each update moves, with their numbers of experts."""
    quantized: QuantizedBase | None = None
    vision: Vision | None = None
    """How it takes images, if the check has any."""
    train_vision: bool = False

    @classmethod
    def of(
        cls, full: FullModel, shrunken: Any, folder: Path, keeps_dropout: bool = False, device: torch.device = _CPU
    ) -> "TinyModel":
        if (quantization := full.quantization) is None:
            return cls._unquantized(full, shrunken, folder, keeps_dropout)
        for name, weight in shrunken.named_parameters():
            if name in quantization.weights:  # an absmax is held in the dtype of the real files
                weight.data = weight.data.to(quantization.absmax_dtype).to(weight.dtype)
        tiny = cls._unquantized(full, shrunken, folder, keeps_dropout)
        base = QuantizedBase.of(quantization, shrunken, folder, device)
        if (settings := full.stored_quantization) and isinstance(tiny.model, Path):
            with suppress(Exception):  # transformers can't quantize every model, and the report then says so
                base = base.stored_by_transformers(shrunken, partial(tiny._load, tiny.model, torch.float32), settings)
        return replace(tiny, quantized=base)

    @classmethod
    def _unquantized(cls, full: FullModel, shrunken: Any, folder: Path, keeps_dropout: bool) -> "TinyModel":
        names = dict(shrunken.named_parameters())
        frozen = [name for name, own in full.model.named_parameters() if not own.requires_grad and name in names]
        adapter = save_adapter(full.adapters, shrunken, folder / "adapter", keeps_dropout) if full.adapters else None
        whole = _with_towers(shrunken, full.stock_class)
        built = cls(whole, False, adapter, frozen, needs_image=type(shrunken) is not full.stock_class)
        built = replace(built, vision=get_vision(shrunken), train_vision=full.train_vision)
        if full.ref is None:
            return built
        whole.generation_config = GenerationConfig()  # the model's own may not be valid for it
        tiny = replace(built, model=folder / "model", trust_remote_code=full.ref.trust_remote_code)
        try:
            whole.save_pretrained(tiny.model)
            loaded = tiny.read(tiny.model, torch.float32)
            if not torch.equal(loaded.get_input_embeddings().weight, whole.get_input_embeddings().weight):
                raise LookupError("it doesn't find the keys that it has written")
        except Exception as error:  # some types can't read back what they have written
            return replace(built, unsaved=first_line(error).rstrip(".:"))
        return tiny

    def load_reference(self, dtype: torch.dtype) -> Any:
        """Build the model with transformers and peft alone."""
        model = self.read(self.model, dtype) if isinstance(self.model, Path) else cast(copy.deepcopy(self.model), dtype)
        for name, values in load_file(self.quantized.values).items() if self.quantized else ():
            model.get_parameter(name).data.copy_(values)
        text_class = type(text_model(model) if self.needs_image else model)
        if self.adapter and self.is_adapter_exported:
            model = _load_adapter(model, self.adapter)
        elif self.adapter:
            _inject_adapter(model, self.adapter)
        model.__class__ = text_class
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(hf_name(name) not in self.frozen and parameter.is_floating_point())
        return cast(model, dtype)

    def read(self, folder: Path, dtype: torch.dtype) -> Any:
        return cast(self._load(folder, dtype), dtype)

    def _load(self, folder: Path, dtype: torch.dtype, **options: Any) -> Any:
        """Load without the kernels that transformers would fetch from the hub, which training doesn't use."""
        eager = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
        trusts = self.trust_remote_code
        auto = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trusts), trusts)
        with compat.without_timm():
            return auto.from_pretrained(folder, dtype=dtype, trust_remote_code=trusts, **eager, **options)


def _with_towers(shrunken: Any, stock_class: type) -> Any:
    """Return a tiny wrapper in its stock class, with random values in the parts that were emptied."""
    if not dropped_modules(shrunken) and type(shrunken) is stock_class:
        return shrunken
    with seeds.keyed("check", "towers"):
        whole = compat.construct(stock_class, shrunken.config, torch.float32).eval()
        perturb(whole.parameters())
    whole.load_state_dict(shrunken.state_dict(), strict=False)
    return whole


def cast(model: Any, dtype: torch.dtype) -> Any:
    """In 16 bits the buffers stay as they are. A rounded rotary table would cost far more than the precision does."""
    if dtype.itemsize > 2:
        return model.double() if dtype == torch.float64 else model.float()  # `to` would make a complex table real
    wide = {hf_name(name) for name in kept_in_fp32(model, dtype)}
    for name, parameter in model.named_parameters():
        own = torch.float32 if hf_name(name) in wide else dtype
        parameter.data = parameter.data.to(own if parameter.is_floating_point() else None)
    return model


def hf_name(name: str) -> str:
    """Strip what peft's wrappers put into a parameter's name."""
    name = name.replace(f".{MAGNITUDES}.default.weight", f".{MAGNITUDES}")
    return re.sub(r"(\.token_adapter)?\.base_layer\b|((?<=\.lora_[AB])|(?<=_tokens_delta))\.default\b", "", name)


def parameter_adapters(model: Any) -> dict[torch.Tensor, tuple[str, int | None]]:
    """Give peft's matrices for stacked experts and routers plait's names, and the number of experts that they join."""
    return {
        matrix["default"].weight: (name, layer.num_experts if layer.get_param().ndim == 3 else None)
        for path, layer in model.named_modules()
        if type(layer).__name__ == "ParamWrapper"
        for name, matrix in zip(
            lora_names(f"{hf_name(path)}.{layer.parameter_name}"), (layer.lora_A, layer.lora_B), strict=True
        )
    }


def make_check_model(
    model: Any, needs: list[str], sizes: SizeOverrides | None = None, keeps_dropout: bool = False
) -> Any:
    try:
        shrunken = _shrink_model(model, needs, sizes or SizeOverrides(), keeps_dropout, is_saved=True)
    except Refusal:  # one that doesn't load back can still be checked as a built model
        shrunken = _shrink_model(model, needs, sizes or SizeOverrides(), keeps_dropout, is_saved=False)
    if error := _config_error(shrunken.config):
        raise _unshrinkable(model, error)
    return shrunken


def make_first_check_model(model: Any, needs: list[str], options: Sequence[SizeOverrides]) -> Any:
    """Take the first of the sizes at which a tiny model runs."""
    for sizes in options[:-1]:
        with suppress(Refusal):
            return make_check_model(model, needs, sizes)
    return make_check_model(model, needs, options[-1])


def _shrink_model(model: Any, needs: list[str], sizes: SizeOverrides, keeps_dropout: bool, is_saved: bool) -> Any:
    stand_in = copy.copy(model)
    stand_in.config = copy.deepcopy(model.config)
    if not keeps_dropout:
        for config, key in find_dropout_settings(stand_in.config):
            vars(config)[key] = 0.0
    try:
        shrunken = shrink(stand_in, needs, 1, sizes, is_saved)  # with other weights than the probe has seen
    except CannotShrink as reason:
        raise _unshrinkable(model, str(reason)) from None
    if name := find_altered_module(model, shrunken):
        raise Refusal(
            f"{name} isn't as the config builds it, so no tiny model would have it. "
            "Make that change with a plan's replace."
        )
    return shrunken


def _unshrinkable(model: Any, reason: str) -> Refusal:
    return Refusal(
        f"{type(model).__name__} can't be shrunk to a tiny model ({reason}), so it can't be checked. If its config is "
        "right, it still trains under ZeRO, on its stock path."
    )


def _config_error(config: Any) -> str | None:
    """Return why transformers wouldn't save this config, if it wouldn't."""
    try:
        config.validate()
    except Exception as error:  # each config has validators of its own
        return first_line(error).rstrip(".")
    return None


def find_dropout_settings(config: Any) -> Iterator[tuple[Any, str]]:
    """Yield the settings that ask for dropout or jitter, each with its config."""
    for key, value in vars(config).items():
        if hasattr(value, "sub_configs"):
            yield from find_dropout_settings(value)
        elif isinstance(value, float) and value and re.search(_DROPOUT_KEYS, key):
            yield config, key


def save_adapter(adapters: Adapters, shrunken: Any, folder: Path, keeps_dropout: bool) -> Path:
    config, present = copy.deepcopy(adapters.config), dict(shrunken.named_modules())
    config.target_modules = {name for name in adapters.layers if name in present}
    config.target_parameters = [name for name in adapters.parameters if parent(name) in present] or None
    for name in config.target_parameters or ():  # peft may have derived these from the names of layers
        config.rank_pattern[re.escape(name)] = adapters.rank(name)
        config.alpha_pattern[re.escape(name)] = adapters.parameters[name].lora_alpha["default"]
    config.lora_dropout = config.lora_dropout if keeps_dropout else 0.0
    config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = [name for name in config.modules_to_save or () if name in present] or None
    tokens = list(range(3, vocabulary_size(shrunken), vocabulary_size(shrunken) // 12))  # some on every rank
    config.trainable_token_indices = dict.fromkeys(adapters.rows, tokens) or None
    tiny = Adapters.from_peft_config(config, shrunken)
    values = tiny.values(seed=0)
    values |= {f"{name}.{TOKEN_ROWS}": shrunken.get_submodule(name).weight.detach()[tokens] for name in adapters.rows}
    if config.use_dora:
        values |= {f"{name}.{MAGNITUDES}": row_norms(shrunken.get_submodule(name)) for name in tiny.layers}
    with seeds.keyed("check"):
        perturb(values.values())
    config.save_pretrained(str(folder))
    stored = to_peft(values, list(tiny.parameters))
    save_file({KEY_PREFIX + key: value.contiguous() for key, value in stored.items()}, folder / ADAPTER_WEIGHTS)
    return folder


def _load_adapter(model: Any, adapter: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter).get_base_model()


def _inject_adapter(model: Any, adapter: Path) -> None:
    from peft import inject_adapter_in_model

    config = read_config(str(adapter))
    config.modules_to_save = None  # peft would train copies, and so untie them
    config.lora_dropout = 0.0 if config.target_parameters else config.lora_dropout  # or else peft refuses
    inject_adapter_in_model(config, model)
    values = load_file(adapter / ADAPTER_WEIGHTS)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            key = name.replace(".default.", ".") if re.search(r"\.lora_[AB]\.", name) else hf_name(name)
            parameter.copy_(values.get(KEY_PREFIX + key, parameter))
