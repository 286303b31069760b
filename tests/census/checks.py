"""What each of two ranks does for one type. It takes `plait check`'s own steps, but those that columns share only once.

The layouts share the full model, the tiny one and its reference. bf16 and the adapter use ZeRO-3's probe result, and
the adapter's layers are chosen on the tiny model.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from unittest import mock

import torch
from tqdm import tqdm

import plait
from plait.config.lora import Lora
from plait.distributed.sync import run_on_rank0
from plait.errors import first_line
from plait.models import source
from plait.models import tiny as sizes
from plait.models.adapters import Adapters
from plait.models.experts import is_mixture
from plait.models.ref import make_model_ref
from plait.models.structure import drop_modules, dropped_modules, meta_copy
from plait.models.tiny import short_chunks
from plait.models.vision import get_vision, set_vision
from plait.models.wrappers import is_wrapper, text_model
from plait.resolve.model import ModelSpec, open_model
from plait.resolve.plan import default_plan
from plait.tools.check.compare import CheckSetup
from plait.tools.check.config import CheckConfig
from plait.tools.check.images import room_for_two
from plait.tools.check.models import SHORT_MICRO_BATCH, TinyModel, make_check_model, save_adapter
from plait.tools.check.on_device.compare import Baseline, Comparison
from plait.tools.check.on_device.engine import DeviceEngineUnderTest, broadcast
from plait.tools.check.optimizers import make_check_optimizer
from plait.tools.check.quantized import QuantizedBase
from plait.tools.check.run import (
    Check,
    PreparedCheck,
    compute_on_rank0,
    device_of_run,
    open_full_model,
    quiet_check,
    train_reference,
    with_check_sizes,
)
from plait.training import inputs
from plait.training.recipes import read_recipe
from tests.census.cells import (
    ADAPTER,
    BF16,
    EXPERT,
    EXPORT,
    GATHERED,
    IMAGES,
    LAYOUTS,
    PIPELINE,
    QLORA,
    SHARDED,
    TENSOR,
    ZERO,
    Cell,
)

MOST_STOCK_ERROR = 0.1
"""Beyond this error of the stock model's own gradient in bf16, agreeing with it proves little."""
_CPU = torch.device("cpu")


def check_columns(folder, columns):
    """Check the config in `folder`, which also takes the check's files, and return a cell for each column."""
    config = CheckConfig.of(read_recipe({"model.name": str(folder / "config"), "train.device": "cpu"}))
    tqdm.monitor_interval = 0  # its thread would stay, and the pool would replace the rank
    traced = {"text_model": partial(_traced_once, {})}
    with quiet_check(config), mock.patch.multiple(source, **traced), mock.patch.multiple(inputs, **traced):
        config, on_text = replace(config, layout=LAYOUTS[ZERO]), [column for column in columns if column != IMAGES]
        checks = dict.fromkeys(on_text, _Checks(replace(config, images=False), folder, on_text))
        checks[IMAGES] = _Checks(replace(config, images=True, train_vision=True), folder, [ZERO, PIPELINE])
        return {column: checks[column].cell(column) for column in columns}


def _traced_once(known, whole, adapted=(), images=False):
    """Like `text_model`, whose trace would be the same for each of the eight engines on one tiny wrapper."""
    if not is_wrapper(whole):
        return text_model(whole, adapted, images)
    if (key := (whole.config.to_json_string(), images)) not in known:
        known[key] = text_model(whole, adapted, images)
        return known[key]
    text = meta_copy(whole)
    text.__class__ = type(known[key])
    drop_modules(text, dropped_modules(known[key]))
    set_vision(text, get_vision(known[key]))
    return text


def _on_rank0(work):
    return broadcast(compute_on_rank0(work))


def _every_expert(key, value):
    """Every token goes to every expert, and attends to every key. Rounding would flip a choice between them."""
    if type(value) is not int or value < 1:
        return None
    if re.fullmatch(sizes.CHOSEN_EXPERT_KEYS, key) or (re.fullmatch(sizes.EXPERT_KEYS, key) and value > 1):
        return 4
    if re.fullmatch(sizes.SPARSE_BUDGET_KEYS, key):
        return sizes.POSITIONS
    return 1 if re.fullmatch(sizes.EXPERT_GROUP_KEYS, key) else None


class _Checks:
    def __init__(self, config, folder, columns):
        self._config, self._folder = config, Path(folder)
        needed = {column if column in LAYOUTS else ZERO for column in columns} | (
            {TENSOR} if QLORA in columns else set()
        )
        self._layouts = [column for column in LAYOUTS if column in needed]
        self._optimizer = make_check_optimizer(config.optimizer)
        self._probes, self._cells, self._opening_refusal = {}, {}, None

    def cell(self, column):
        try:
            if column == BF16:
                return self._bf16()
            if column == EXPERT and self._is_taken_for_dense():
                return Cell("WRONG", "Its config has experts, but plait takes it for dense.")
            if column == ADAPTER:
                return self._adapter()
            if column == QLORA:
                return self._qlora()
            if column == IMAGES:
                return self._images()
            if (layout := ZERO if column == EXPORT else column) not in self._cells:
                self._check_layout(layout)
            return self._cells[column]
        except plait.Refusal as refusal:
            return Cell("refused", first_line(refusal).replace(f"model.name={self._folder / 'config'}", "It"))

    @cached_property
    def _full(self):
        """Only rank 0 gets the full model."""
        if self._opening_refusal:
            raise self._opening_refusal
        try:
            return open_full_model(self._config, *run_on_rank0("census", lambda: device_of_run(self._config)))[0]
        except plait.Refusal as refusal:
            self._opening_refusal = refusal
            raise

    def _is_taken_for_dense(self):
        full = self._full
        return _on_rank0(lambda: not is_mixture(full.model))

    def _probe(self, column):
        """Return the layout, the probe's result, and the cell's `split`."""
        full, layout = self._full, with_check_sizes(LAYOUTS[column])

        def probe():
            full.layout = full.choose_layout(LAYOUTS[column])
            plan = default_plan(full.model, layout, "cpu")
            result, _ = full.probe(plan, layout)
            if layout.context > 1:
                return layout, result, GATHERED if result.context.gathered else SHARDED
            if layout.tensor > 1:
                return layout, result, round(100 * full.sharded_fraction(plan, result))
            return layout, result, round(100 * full.expert_fraction()) if layout.expert > 1 else None

        if column not in self._probes:
            self._probes[column] = _on_rank0(probe)
        return self._probes[column]

    def _shrink(self, overrides=None):
        full, layouts = self._full, [LAYOUTS[column] for column in self._layouts]
        needs = [full.required_modules(default_plan(full.model, own, "cpu"), own, []) for own in layouts]
        return make_check_model(full.model, [*chain(*needs)], overrides)

    @cached_property
    def _shrunken(self):
        return self._shrink()

    def _prepare(self, make_tiny):
        full, (layout, result, _) = self._full, self._probe(self._layouts[0])

        def prepare():
            tiny = make_tiny()
            with short_chunks(full.model):
                reference, precision, rows, steps = train_reference(
                    tiny, full, layout, result.max_positions, {}, self._optimizer
                )
            return CheckSetup(tiny, layout, result, precision, reference.model.training, rows), steps

        return PreparedCheck(*_on_rank0(prepare), [], None, [], {}, self._optimizer)

    @cached_property
    def _prepared(self):
        return self._prepare(lambda: TinyModel.of(self._full, self._shrunken, self._folder))

    def _under(self, prepared, column):
        layout, result, _ = self._probe(column)
        layout = replace(layout, micro_batch_tokens=room_for_two(prepared.setup.batches[0], SHORT_MICRO_BATCH))
        return replace(prepared, setup=replace(prepared.setup, layout=layout, probe=result))

    def _check_layout(self, column):
        (_, result, split), prepared = self._probe(column), self._prepared
        check = Check(self._under(prepared, column), self._folder / column)
        difference = check.run()
        is_narrow = prepared.setup.precision != "fp64"
        note = "The stock model doesn't run in fp64, so it is checked in fp32." * is_narrow
        if split == GATHERED:
            note = f"Context ranks gather the tokens for {', '.join(sorted(result.context.gathered))}. {note}".strip()
        self._cells[column] = _judge(check, difference, note, split)
        if column == ZERO:
            self._cells[EXPORT] = _judge_export(check, difference, prepared.setup.tiny)

    def _with_adapter(self, base):
        adapters = Adapters.of(Lora.of({"rank": 2}), meta_copy(self._shrunken))
        adapter = save_adapter(adapters, self._shrunken, self._folder / "first adapter", keeps_dropout=False)
        return replace(base, adapter=adapter, frozen=[name for name, _ in self._shrunken.named_parameters()])

    def _adapter(self):
        prepared = self._prepare(partial(self._with_adapter, self._prepared.setup.tiny))
        return self._first_step(prepared, ZERO, self._folder / ADAPTER)

    def _qlora(self):
        base = self._prepared.setup.tiny

        def quantized():
            tiny = self._with_adapter(base)
            spec = ModelSpec(make_model_ref(tiny.model), Lora.of({"adapter": tiny.adapter}), quantize="nf4")
            quantization = open_model(spec, torch.float32).quantization
            return replace(tiny, quantized=QuantizedBase.of(quantization, self._shrunken, self._folder, _CPU))

        prepared = self._prepare(quantized)
        cells = [self._first_step(prepared, column, self._folder / QLORA / column) for column in (ZERO, TENSOR)]
        return next((cell for cell in cells if cell.verdict == "WRONG"), cells[0])

    def _first_step(self, prepared, column, folder):
        check = Check(self._under(prepared, column), folder)
        difference = check.run(is_first_step_only=True)
        return _judge(check, difference) if difference else _judge_export(check, None, prepared.setup.tiny)

    def _images(self):
        """Under ZeRO-3 a rank goes without a picture, and a pipeline's later stage never sees one."""
        folder, cells = self._folder / IMAGES, []
        prepared = self._prepare(lambda: TinyModel.of(self._full, self._shrunken, folder))
        for column in (ZERO, PIPELINE):
            try:
                check = Check(self._under(prepared, column), folder / column)
            except plait.Refusal as refusal:
                return cells[0]._replace(note=f"With images, {first_line(refusal)}")
            cells.append(_judge(check, check.run(is_first_step_only=True)))
            if cells[-1].verdict == "WRONG":
                break
        return cells[-1]

    def _bf16(self):
        """Hold one step against the stock model in fp64, within a multiple of the stock model's own error in bf16."""
        full, setup = self._full, replace(self._prepared.setup, precision="bf16")

        def expect():
            tiny = setup.tiny
            if _has_choices(full.model.config.to_dict()):
                with suppress(plait.Refusal):  # a model may insist on one expert for each token
                    tiny = TinyModel.of(full, self._shrink(sizes.SizeOverrides(_every_expert)), self._folder / BF16)
            has_sdpa = setup.probe.execution.attention != "eager"
            with short_chunks(full.model):
                sample = {key: rows[1:2] for key, rows in batch.items()}
                baseline = Baseline(tiny, "bf16", _CPU, {}, self._optimizer, sample, has_sdpa)
                baseline.train(setup.has_dropout)
                try:
                    return tiny, baseline.expect(batch, 1.0)
                except Exception as error:
                    return tiny, Cell("unproven", f"The stock model doesn't run in bf16: {first_line(error)}.")

        batch = setup.batches[1]
        tiny, expected = _on_rank0(expect)
        if isinstance(expected, Cell):
            return expected
        engine = DeviceEngineUnderTest(replace(setup, tiny=tiny), [], self._optimizer)
        with short_chunks(engine.modules[""]):
            comparison = Comparison.of(engine, engine.full_step(batch), expected)
        if comparison.difference:
            return Cell("WRONG", f"{comparison.difference}.")
        if expected.norm.stock > MOST_STOCK_ERROR:
            return Cell("unproven", f"In bf16 the stock tiny model's own gradient is off by {expected.norm.stock:.0%}.")
        return Cell("right", worst_error=max(row.fraction_of_limit for row in comparison.rows.values()))


def _has_choices(settings):
    return any(
        _has_choices(value) if isinstance(value, dict) else _every_expert(str(key), value)
        for key, value in settings.items()
    )


def _judge(check, difference, note="", split=None):
    return Cell("WRONG", f"{difference}.") if difference else Cell("right", note, split, max(check.errors.values()))


def _judge_export(check, difference, tiny):
    if "export" in check.errors:
        return _judge(check, difference)
    if tiny.unsaved:
        return Cell("unproven", f"Stock transformers doesn't load its own tiny model back: {tiny.unsaved}.")
    return Cell("unproven", "" if difference else "Its adapter can only be exported merged.")
