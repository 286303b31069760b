"""The engine runs one model under one layout, and is used as if there were one process."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from plait.config.layout import Layout
from plait.config.quantization import Quantize
from plait.cpu import threads
from plait.cpu.allocator import release_large_blocks
from plait.distributed import job
from plait.distributed.background import BackgroundTask
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0
from plait.engine.buffers import cast_buffers, wide_buffers
from plait.engine.build import build, make_batcher
from plait.engine.checkpoint.checkpointer import Checkpointer
from plait.engine.config import EngineConfig
from plait.engine.expert_load import RouterBias
from plait.engine.export.exporter import export_engine
from plait.engine.export.metadata import ExportMetadata, reason_to_merge
from plait.engine.export.writers import ExportTarget
from plait.engine.generation.generator import Generated, Generator
from plait.engine.loss import LossFunction, Result, ScoreFunction, refuse_if_nested
from plait.engine.optim.factories import OptimizerFactory, SchedulerFactory
from plait.engine.optim.master import MasterOptimizer, UserParamGuard
from plait.engine.step import SplitBatch, StepRunner
from plait.engine.teacher import EngineParts, teaching
from plait.engine.untrained import UntrainedTensors
from plait.engine.weights import BaseWeights, full_state_dict
from plait.errors import Refusal
from plait.kernels.fp64 import at_least_fp32
from plait.models.classifier import SCORE, make_score_head
from plait.models.dora import dora_adapters, keeping_norms
from plait.models.lora_layers import get_lora_adapter, get_trainable_tokens
from plait.models.moe import selection_biases
from plait.models.source import WeightLoader
from plait.models.vision import placeholder_tokens
from plait.parallel.cpu_offload import Offload
from plait.plan.plan import Plan
from plait.resolve.auto_layout import export_dtype, offload_headroom
from plait.resolve.memory.peak import releases_freed_memory
from plait.resolve.probe.generation import probe_decoding
from plait.resolve.resolve import Resolved
from plait.resolve.trainable_tokens import init_token_rows, log_trainable_tokens
from plait.watched import engine_call

log = logging.getLogger("plait")


class Engine:
    """Every rank makes the same calls with the same arguments, and gets the same results.

    Args:
        model: a hub name, a folder, a causal language model already built, or a plain `nn.Sequential`. A built
            model is copied, with rank 0's values, and left as it is.
        layout: where the numbers live. What it leaves open is chosen; `engine.layout` has the outcome.
        optimizer: gets this rank's trainable shards as (original name, tensor) pairs, and returns a torch
            optimizer. Without it the engine is frozen.
        scheduler: gets the optimizer, and returns a torch scheduler, which is stepped after each update.
        clip: the largest global gradient norm; `None` or 0 for no clipping.
        precision: `"fp32"`, `"bf16"`, `"fp16"` or `"fp64"`; by default bf16 on GPUs that have it, else fp32.
        seed: of fresh weights and of dropout.
        heads: extra modules on the last hidden state, trained as copies; a loss reads `out.heads[name]`.
        num_labels: makes the model a classifier, with `out.heads["score"]` as its head, and exports it as one.
        lora: trains only adapters. It takes the keys of a recipe's `model.lora`, such as `{"rank": 8}`.
        quantize: `"nf4"` or `"int8"` holds the blocks' frozen weights under `lora` in 4 or 8 bits (QLoRA).
        dropout: `False` steps in evaluation mode, so that `step` and `score` see the same numbers.
        plan: gets the built-in `Plan`, and edits it.
        freeze: globs of parameters that don't train.
        images: whether batches may have images. `False` leaves a vision tower out, which saves its memory. By default
            they may if the model and the layout allow it.
        train_vision: trains the vision tower too, and not only its projector. With `lora`, both get adapters.
        moe_router_bias_update_rate: how far each update moves a router's selection bias towards an even load.
        tokenizer: is saved with exports in place of the model's own, and may be a processor. Its EOS, and the token
            with which its chat template ends a turn, also stop generation. With `lora`, the rows of its new and
            untrained special tokens train.
        config: overrides for the model's config. This and the next three need a name or a folder.
        pretrained: `False` draws fresh weights, and `"partly"` those that the files lack.
        revision: of a hub model.
        trust_remote_code: whether a model may bring its own code.
        device: `"cpu"` or `"cuda"`; by default that of the job.
    """

    @engine_call("Engine")
    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        layout: Layout | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        clip: float | None = None,
        precision: str | None = None,
        seed: int = 0,
        heads: Mapping[str, nn.Module] | None = None,
        num_labels: int | None = None,
        lora: Mapping[str, Any] | None = None,
        quantize: Quantize | None = None,
        dropout: bool = True,
        plan: Callable[[Plan], object] | None = None,
        freeze: str | Sequence[str] = (),
        images: bool | None = None,
        train_vision: bool = False,
        moe_router_bias_update_rate: float = 0.0,
        tokenizer: Any | None = None,
        config: Mapping[str, Any] | None = None,
        pretrained: bool | Literal["partly"] = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
        device: job.DeviceType | None = None,
    ) -> None:
        arguments = EngineConfig(**{name: value for name, value in dict(locals()).items() if name != "self"})
        self._build(arguments, arguments.resolve())

    @engine_call("Engine")
    def _build(self, config: EngineConfig, resolved: Resolved) -> None:
        """Parallelize the model, load this rank's weights, and set up what the methods need."""
        ranks, source, optimizer, seed = job.join(config.device), resolved.source, config.optimizer, config.seed
        self.rank, self.device, self.precision = ranks.rank, ranks.device, resolved.device.precision
        self.layout, self.plan = resolved.layout, resolved.plan
        self._source, self._stats = source, resolved.stats
        if releases_freed_memory(self.layout, self.device.type):
            release_large_blocks()
        biases = selection_biases(source.hf_model) if config.moe_router_bias_update_rate else []
        self._row_size, merge_reason = _prepare_adapters(source, seed, optimizer is not None, bool(biases))
        heads = dict(config.heads or {})
        if config.num_labels is not None:
            heads[SCORE] = make_score_head(source.whole_model, config.num_labels, source.stored_score(), seed)
        self._mesh = Mesh.of(ranks, self.layout)
        self.data_rank = self._mesh.data_rank
        self._model = build(resolved, heads, self._mesh, seed, config.dropout)
        base = BaseWeights.of(source, self._model.table)
        self._base = replace(base, names=base.names.difference(biases))
        self._untrained = UntrainedTensors(source, seed, are_left_in_base=self._base.digest is not None)
        source.release()
        self._runner = StepRunner(self._model, make_batcher(resolved, self._model.root), self._mesh, seed)
        if buffers := wide_buffers(self._model, source, self.rank):
            self._runner.around_passes.append(partial(cast_buffers, self._model.root, buffers, resolved.device.dtype))
        if adapters := dora_adapters(self._model.root):
            self._runner.around_passes.append(partial(keeping_norms, adapters))
        if biases:
            self._runner.router_bias = RouterBias(self._model, self.rank, biases, config.moe_router_bias_update_rate)
            self._runner.around_passes.append(self._runner.router_bias.in_passes)
        self._guard = _guard_user_parameters(config.model, heads)
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = MasterOptimizer(self._model, self._mesh, optimizer, config.scheduler, config.clip)
        if activations := self._model.activation_offload:
            self._runner.around_passes.append(activations.running)
            activations.pool.reserved = partial(_host_state_to_come, self._model.data_parallel.offload, self.optimizer)
        if self.device.type == "cpu":
            threads.pin_threads(job.local_rank(), job.local_ranks())
            threads.keep_gloo_from_preempting()
        elif optimizer is not None and self.layout.offload != "none":
            threads.use_share_of_cores(job.local_ranks())
        self._export_metadata = cache(partial(_export_metadata, source, merge_reason, biases))
        self._checkpointer = Checkpointer(
            self._model, self._mesh, self._runner, self._optimizer, self._export_metadata, self._base, self._untrained
        )
        probe = partial(probe_decoding, source.hf_model, self.plan, self.layout, resolved.probe)
        decoding = cache(lambda has_images: run_on_rank0("generate", partial(probe, has_images)))
        self._generator = Generator(self._model, self._mesh, self.layout, self._runner, source.hf_model, decoding)

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """What the `optimizer` function returned. It is `None` on a frozen engine, and on a rank with no shards."""
        return self._optimizer.optimizer if self._optimizer else None

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in backward: dynamic in fp16, and 1 otherwise."""
        return self._optimizer.loss_scale.value if self._optimizer else 1.0

    @property
    def pad_token_id(self) -> int | None:
        """The pad token of exports. A stock classifier scores the last token that isn't one, so a loss must too."""
        return self._export_metadata().pad_token_id

    @engine_call("step")
    def step(
        self,
        batch: Mapping[str, Any],
        loss: LossFunction | None = None,
        *,
        local: bool = False,
        teacher: "Engine | None" = None,
    ) -> Result:
        """Make one update on the whole batch. With `local`, each data rank passes rows of its own, any number.

        `loss(out, rows)` runs once per micro-batch and returns a `Loss`; by default it is cross-entropy.
        With a `teacher` on the same layout it may read `out.divergence`, and by default it is the forward KL.
        """
        if not (optimizer := self._optimizer):
            raise Refusal("This engine is frozen. To train, pass optimizer=lambda named: torch.optim.AdamW(named).")
        before_update = partial(self._place_offloaded_state, optimizer)
        with self._taught_by(teacher, batch, loss, local, trains=True) as function:
            return self._runner.train_step(batch, function, local, optimizer, self._guard, before_update)

    @engine_call("evaluate")
    def evaluate(
        self,
        batch: Mapping[str, Any],
        loss: LossFunction | None = None,
        *,
        local: bool = False,
        teacher: "Engine | None" = None,
    ) -> Result:
        """Do what `step` does, without gradients, dropout or update."""
        with self._taught_by(teacher, batch, loss, local, trains=False) as function:
            return self._runner.evaluate(batch, function, local)

    @engine_call("score")
    def score(self, batch: Mapping[str, Any], function: ScoreFunction, *, local: bool = False) -> Any:
        """Call `function(out, rows)` on all rows in order, without gradients or dropout; with `local`, on one's own.

        It returns a tensor with one entry a row, or a tuple or dict of them. They come back on the batch's device.
        """
        return self._runner.score(batch, function, local)

    @engine_call("generate")
    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        local: bool = False,
        seed: int | Sequence[int] | None = None,
        return_dict_in_generate: bool = False,
        **options: Any,
    ) -> Any:
        """Return each prompt with the tokens that stock `generate` gives it alone. `options` are that method's.

        They include the images of a processor's output, or `image_inputs` with an entry for each prompt.
        Samples follow from the engine's seed and the number of the call, or else from `seed` alone.
        `seed` and `max_new_tokens` may have a number for each prompt, whose samples then don't depend on its index.
        With `return_dict_in_generate` the result has `.sequences`, and `.lengths`, which counts their new tokens.
        """
        if self._optimizer is not None and self.device.type == "cpu":
            release_large_blocks()  # sampling and training in turns would fragment the heap
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        generated = self._generator.generate(given, options, local, seed)
        return generated if return_dict_in_generate else generated.sequences

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Inside, calls see the model without LoRA's terms and trained rows, and with the routers' bias as it came.

        What `train_also` has changed stays.
        """
        found = (get_lora_adapter(module) or get_trainable_tokens(module) for module in self._model.root.modules())
        bias = self._runner.router_bias if self._source.adapters else None
        terms: list[Any] = [term for term in (*found, bias) if term and term.is_on]
        for term in terms:
            term.is_on = False
        try:
            yield
        finally:
            for term in terms:
                term.is_on = True

    @engine_call("full_state_dict")
    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Return the full master tensors on the CPU under their original names, and heads under `heads.NAME.`."""
        refuse_if_nested("full_state_dict")
        all_gather_call("full_state_dict", lambda: None)
        return full_state_dict(self._model.root, self._model.table, self._mesh) | self._untrained.state_dict()

    @engine_call("export")
    def export(
        self, path: str | os.PathLike[str], *, dtype: torch.dtype | str | None = None, merge: bool = False
    ) -> None:
        """Write a folder for stock `from_pretrained`, by default in the dtype that the weights came in.

        With LoRA it is an adapter for stock peft, unless `merge` adds that into the model's weights. It is merged
        anyway where no adapter could carry all that differs from the base, such as an edited config.
        """
        refuse_if_nested("export")
        target = ExportTarget(Path(path).expanduser(), export_dtype(dtype), merge)
        export_engine(self._model, self._mesh, self._source, self._export_metadata, self._base, self._untrained, target)

    @engine_call("save")
    def save(self, path: str | os.PathLike[str], extra: Any = None, *, wait: bool = True) -> BackgroundTask:
        """Write a checkpoint that loads on any layout, with rank 0's `extra`: plain data and tensors.

        Without `wait` it returns once the state is copied. The result has `done()` and `wait()`, which raises if
        the save has failed; otherwise the next `save` or `load`, or the end of the program, does.
        If the host has no room for the copy, it waits all the same.
        """
        refuse_if_nested("save")
        return self._checkpointer.save(Path(path).expanduser().resolve(), extra, is_waited_for=wait)

    @engine_call("load")
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Go on from a checkpoint, and return its `extra`. A frozen engine takes only the weights."""
        refuse_if_nested("load")
        return self._checkpointer.load(Path(path).expanduser().resolve())

    def _taught_by(
        self, teacher: "Engine | None", batch: Mapping[str, Any], loss: LossFunction | None, local: bool, trains: bool
    ) -> AbstractContextManager[LossFunction | None]:
        if teacher is None:
            return nullcontext(loss)
        if not isinstance(teacher, Engine) or teacher is self:
            raise Refusal("teacher= takes another engine, such as plait.Engine(name, layout=engine.layout).")
        theirs, own = (EngineParts(each._model, each._runner, each.layout) for each in (teacher, self))
        return teaching(theirs, own, batch, loss, local, trains)

    def _place_offloaded_state(self, optimizer: MasterOptimizer, batch: SplitBatch) -> None:
        """Under `offload=auto` this runs before the first update, so the optimizer makes its state where it stays."""
        if (offload := self._model.data_parallel.offload) and not offload.is_placed and batch.num_micro_batches:
            tokens = batch.local.tokens // batch.num_micro_batches
            offload.choose_placement(
                offload_headroom(self.layout, self._stats, self.device, tokens, offload.streamed_bytes)
            )
            optimizer.rebind_shards()


def build_engine(config: EngineConfig, resolved: Resolved) -> Engine:
    """Do what `Engine(...)` does, from `config.resolve(workload)`."""
    engine = Engine.__new__(Engine)
    engine._build(config, resolved)
    return engine


@engine_call("generate")
def generate_in_passing(
    engine: Engine, batch: Mapping[str, Any], options: Mapping[str, Any], seeds: Sequence[int]
) -> Generated:
    """Do what `generate` does, for a run that rarely samples. It leaves the allocator as steps are fastest with it."""
    given = {key: batch[key] for key in ("input_ids", "attention_mask")}
    others = {key: value for key, value in batch.items() if key not in given}
    return engine._generator.generate(given, {**others, **options}, False, seeds)


def prefetch_images(engine: Engine, batch: Mapping[str, Any], has_function: bool) -> None:
    """Begin to load the images that this rank will need for a later call on `batch`, with or without a function."""
    engine._runner.local_batch(batch, local=False, has_function=has_function)


def with_placeholders_suppressed(engine: Engine, suppressed: Sequence[int] | None) -> list[int]:
    """Return a value for `suppress_tokens`: these, or else the model's own, and the placeholders of other media."""
    model = engine._source.hf_model
    own = model.generation_config.suppress_tokens if suppressed is None else suppressed
    return [*(own or ()), *placeholder_tokens(model.config)]


def eos_token_ids(engine: Engine) -> Any:
    return engine._source.hf_model.generation_config.eos_token_id


def left_out_of_optimizer(engine: Engine) -> list[str]:
    """Return the names of the trainable parameters that the optimizer hasn't taken. This is a collective."""
    return engine._optimizer.left_out_names() if engine._optimizer else []


def is_mixture(engine: Engine) -> bool:
    return engine._model.root.routers is not None


def count_flops(engine: Engine) -> int:
    return engine._runner.flops


def count_parameters(engine: Engine) -> tuple[int, int]:
    """Return how many parameters train, and how many the ranks hold in all, with adapters and heads."""
    buffers = {name for name, _ in engine._source.hf_model.named_buffers(remove_duplicate=False)}
    specs = [spec for spec in engine._model.table.values() if spec.saved and spec.name not in buffers]
    return sum(prod(spec.shape) for spec in specs if spec.trains), sum(prod(spec.shape) for spec in specs)


def count_updates(engine: Engine) -> int:
    return engine._optimizer.updates if engine._optimizer else 0


def token_row_scale(engine: Engine) -> float | None:
    """Return the root mean square of trained tokens' rows, if there are new ones that train beside LoRA."""
    return engine._row_size


def _export_metadata(source: WeightLoader, merge_reason: str | None, biases: list[str]) -> ExportMetadata:
    metadata = ExportMetadata.of(source, merge_reason)
    return replace(metadata, dtypes=metadata.dtypes | {name: at_least_fp32(metadata.dtypes[name]) for name in biases})


def _prepare_adapters(
    source: WeightLoader, seed: int, trains: bool, moves_bias: bool
) -> tuple[float | None, str | None]:
    """Start the rows of trainable tokens. Return their scale, and why exports can't be adapters if they can't."""
    if source.adapters is None:
        return None, None
    own_size = run_on_all("Engine", partial(init_token_rows, source, seed))
    # The values of a model that came built are those of rank 0.
    row_size, merge_reason = run_on_rank0("Engine", lambda: (own_size, reason_to_merge(source)))
    if moves_bias:
        merge_reason = merge_reason or "the routers' changed bias"
    if trains:
        log_trainable_tokens(source)
        if merge_reason:
            log.info("An adapter can't carry %s, so exports are whole models.", merge_reason)
    return row_size, merge_reason


def _host_state_to_come(offload: Offload | None, optimizer: torch.optim.Optimizer | None) -> int:
    """An offloaded optimizer makes its state after the first backward pass, when activations have taken their part."""
    return offload.optimizer_state_bytes if offload and optimizer and not optimizer.state else 0


def _guard_user_parameters(model: object, heads: Mapping[str, nn.Module]) -> UserParamGuard:
    if isinstance(model, nn.Sequential):
        return UserParamGuard(
            model.parameters(),
            "A layer or the loss reaches a parameter of the nn.Sequential itself, as through a closure, but the "
            "engine trains its own copy. To share a parameter, make it an attribute of each layer that uses it.",
        )
    complaint = "The loss calls a head itself, but the engine trains its own copy. Use out.heads[name]."
    return UserParamGuard(nn.ModuleDict(heads).parameters(), complaint)
