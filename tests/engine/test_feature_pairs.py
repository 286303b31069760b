"""Every pair of features trains as the unmodified model does in one process, in fp64.

`TABLE` has a column for each feature, and its rows cover every pair of values that can run together. To add a feature,
add its values to `COLUMNS`, its column to `TABLE`, and its effect to `Case`. The first test names the pairs that are
still missing.
"""

import copy
from collections import namedtuple
from itertools import combinations, product
from math import prod
from operator import contains
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import plait
from plait import Layout
from plait.config.layout import OFFLOADS, SCHEDULES, TENSOR_MODES
from plait.models.param_roles import set_role
from tests.support.adapters import make_peft_model, plait_name
from tests.support.batches import ragged
from tests.support.bnb import round_blocks
from tests.support.models import VOCABULARY, tiny, tiny_config
from tests.support.optimizers import adafactor, assign_roles, muon
from tests.support.parity import (
    TOLERANCES,
    Measured,
    adamw,
    assert_all_is_sharded,
    assert_replicas_are_bit_equal,
    assert_same,
    logged_warnings,
    named_parameters,
    on_ranks,
    reference_backward,
)
from tests.support.published import perturbed
from tests.support.vision import PATCH, VISION

OFF = "-"
OPTIMIZERS = {"adamw": adamw, "muon": muon, "adafactor": adafactor}
"""One that steps on shards, one that gathers its updates, and one that steps on whole tensors."""
COLUMNS = {
    "family": ("gpt2", "gemma2", "mixtral"),
    "data": (OFF, "2", "2x2"),  # 2x2 is HSDP: two replicas of two shards
    "context": (OFF, "2"),
    "zero": (OFF, "0", "1", "2", "3"),
    "expert": (OFF, "2"),
    "tensor": (OFF, *TENSOR_MODES),
    "sequence": (OFF, "yes"),
    "pipeline": (OFF, *SCHEDULES),
    "recompute": ("0", "0.5", "1"),
    "activations": (OFF, "host"),
    "tile": (OFF, "5"),
    "lora": (OFF, "lora", "dora"),
    "quantize": (OFF, "nf4"),
    "offload": OFFLOADS,
    "fusion": (OFF, "yes"),
    "optimizer": tuple(OPTIMIZERS),
    "images": (OFF, "frozen", "trains"),  # the tower of a LLaVA around the family's decoder
}
TABLE = """
family  data context zero expert tensor sequence pipeline    recompute activations tile lora quantize offload    fusion optimizer images
mixtral -    -       -    -      -      -        -           1         -           5    dora -        none       yes    adamw     frozen
gemma2  -    -       -    -      1d     yes      gpipe       0.5       host        5    lora nf4      none       -      adamw     trains
mixtral 2x2  2       3    2      -      -        -           1         host        5    dora -        optimizer  -      adamw     -
mixtral 2    -       0    2      -      -        1f1b        0.5       -           5    -    -        none       -      muon      trains
gemma2  2    -       0    -      -      -        zero-bubble 0.5       host        -    lora -        parameters yes    adamw     -
gpt2    -    2       1    -      -      -        gpipe       0.5       -           -    -    -        parameters yes    adamw     frozen
gemma2  -    2       1    -      -      -        interleaved 1         host        -    dora nf4      optimizer  -      muon      trains
gpt2    2    -       1    -      -      -        zero-bubble 1         host        5    lora nf4      none       yes    adafactor -
mixtral 2    -       2    -      -      -        gpipe       0         -           5    dora -        none       yes    adafactor frozen
gpt2    -    2       3    -      -      -        gpipe       1         -           -    dora nf4      none       -      muon      -
mixtral 2    2       3    2      -      -        interleaved 0         -           5    lora -        parameters yes    adafactor trains
gemma2  -    -       -    -      2d     -        gpipe       1         -           -    -    -        auto       -      adamw     -
gpt2    -    -       -    -      2d     -        1f1b        1         -           -    dora -        parameters -      adafactor -
gpt2    -    -       -    -      2d     -        interleaved 0         -           -    dora nf4      optimizer  -      adamw     -
gemma2  -    -       -    -      2d     -        zero-bubble 0         -           -    lora -        none       -      adafactor -
gpt2    -    -       -    -      2.5d   -        -           0         -           5    lora -        none       yes    adamw     -
gemma2  -    -       -    -      2.5d   -        -           0.5       -           -    -    -        optimizer  -      adafactor -
gemma2  -    -       -    -      2.5d   -        -           0.5       host        -    lora nf4      parameters yes    muon      -
gemma2  -    -       -    -      2.5d   -        -           1         host        -    dora -        auto       yes    muon      -
gemma2  -    -       -    -      3d     -        -           0         -           -    lora nf4      optimizer  -      adamw     -
gemma2  -    -       -    -      3d     -        -           0.5       -           5    dora nf4      parameters -      adafactor -
gpt2    -    -       -    -      3d     -        -           1         host        -    -    -        none       yes    adafactor -
gemma2  -    -       -    -      3d     -        -           1         -           -    -    -        auto       -      muon      -
gemma2  2    -       0    -      1d     yes      interleaved 1         -           -    -    -        auto       yes    adafactor frozen
gpt2    -    2       0    -      2d     -        -           0         -           -    dora nf4      optimizer  yes    adamw     -
gpt2    2    -       1    -      2d     -        -           0         -           -    -    -        optimizer  -      muon      -
mixtral -    2       2    -      1d     -        1f1b        0         -           5    -    -        parameters -      adamw     -
mixtral -    2       2    2      1d     yes      zero-bubble 0         -           -    dora nf4      auto       yes    muon      trains
gemma2  -    2       2    -      2d     -        -           1         host        -    lora nf4      optimizer  -      adamw     -
gemma2  -    2       3    -      1d     yes      1f1b        0.5       -           -    dora nf4      optimizer  yes    adafactor -
gpt2    -    2       3    -      2d     -        -           0.5       -           5    lora -        auto       yes    adafactor -
mixtral 2x2  -       0    2      -      -        gpipe       1         host        -    dora -        optimizer  -      muon      -
mixtral 2x2  -       1    2      -      -        1f1b        0.5       host        -    lora nf4      auto       yes    muon      frozen
gpt2    2x2  -       1    -      1d     yes      -           0         -           -    lora -        parameters -      muon      trains
gpt2    2x2  -       2    -      -      -        interleaved 0.5       -           -    lora nf4      none       yes    adamw     -
gemma2  2x2  -       3    -      -      -        zero-bubble 0         -           -    -    -        optimizer  -      adafactor frozen
"""  # noqa: E501
MAX_RANKS = 8
"""Pairs that need more, such as 3D tensor parallel in a pipeline, are in tests/parallel/test_tensor_nd.py."""

CLIP = 0.05
FUSIONS = {
    "gpt2": ("*.mlp", "c_fc", "act"),
    "gemma2": ("*.mlp", "gate_proj", "up_proj"),
    "mixtral": ("*.self_attn", "q_proj", "k_proj", "v_proj"),
}


class Case(namedtuple("Case", COLUMNS)):
    """One row of the table."""

    def name(self):
        return "-".join(f"{column}:{value}" for column, value in self._asdict().items() if value != OFF)

    @property
    def axes(self):
        return {
            "data": {OFF: 1, "2": 2, "2x2": 4}[self.data],
            "context": 1 if self.context == OFF else 2,
            "tensor": {OFF: 1, "1d": 2, "2d": 4, "2.5d": 8, "3d": 8}[self.tensor],
            "pipeline": 1 if self.pipeline == OFF else 2,
        }

    def is_valid(self):
        has_shards = self.data != OFF or self.context != OFF
        return (
            prod(self.axes.values()) <= MAX_RANKS
            and (self.zero != OFF) == has_shards
            and (self.expert == OFF or (self.family == "mixtral" and has_shards))
            and (self.activations == OFF or self.recompute != "0")
            and (self.quantize == OFF or self.lora != OFF)
            and (self.sequence == OFF or self.tensor == "1d")
            and (self.family != "mixtral" or self.tensor in (OFF, "1d"))  # only 1D shards experts
            and (self.images == OFF or self.tensor in (OFF, "1d"))
        )

    def layout(self):
        return Layout(
            **self.axes,
            replicas=2 if self.data == "2x2" else 1,
            zero=None if self.zero == OFF else int(self.zero),
            expert=1 if self.expert == OFF else 2,
            tensor_mode="1d" if self.tensor == OFF else self.tensor,
            tensor_depth=2 if self.tensor == "2.5d" else 1,
            sequence_parallel=self.sequence != OFF,
            pipeline_schedule="1f1b" if self.pipeline == OFF else self.pipeline,
            recompute=float(self.recompute),
            offload=self.offload,
            offload_activations=self.activations != OFF,
            tile_tokens=0 if self.tile == OFF else int(self.tile),
            micro_batch_tokens=40 // self.axes["data"],
        )

    def model(self):
        """The fewest blocks that give each stage one."""
        blocks = 4 if self.pipeline == "interleaved" else 2
        # Of three key heads, two tensor ranks share the middle one.
        gemma = {"layer_types": ["sliding_attention", "full_attention"] * (blocks // 2), "num_key_value_heads": 3}
        changes = {"num_hidden_layers": blocks} | (gemma if self.family == "gemma2" else {})
        if self.images == OFF:
            return tiny(self.family, torch.float64, **changes)
        text = tiny_config(self.family, tie_word_embeddings=self.family == "gemma2", **changes)
        around = {"text_config": text, "image_token_index": IMAGE, "tie_word_embeddings": self.family == "gemma2"}
        config = AutoConfig.for_model(**copy.deepcopy(VISION["llava"]) | around)
        return perturbed(AutoModelForImageTextToText, config, torch.float64)

    def steps(self):
        if self.images == OFF:
            return STEPS
        return [(with_pictures(batch, own), loss) for (batch, loss), own in zip(STEPS, PICTURES, strict=True)]

    def edit_plan(self, plan):
        if self.fusion != OFF:
            parent, *members = FUSIONS[self.family]
            plan[parent if self.images == OFF else f"model.language_model.*{parent}"].fuse(*members)
            if self.images != OFF:
                plan["model.vision_tower.**.self_attn"].fuse("q_proj", "k_proj", "v_proj")


HEADER, *ROWS = (line.split() for line in TABLE.strip().splitlines())
CASES = [Case(*row) for row in ROWS]


def pairs_in(cases):
    return {pair for case in cases for pair in combinations(zip(COLUMNS, case, strict=True), 2)}


def can_run_together(values):
    """Where `values` leaves them open, some columns take a value that combines with all others."""
    free = {
        column: COLUMNS[column][0] for column in ("activations", "tile", "offload", "fusion", "optimizer", "images")
    }
    free["recompute"] = "1"
    choices = [[(free | values)[column]] if column in free | values else COLUMNS[column] for column in COLUMNS]
    return any(Case(*row).is_valid() for row in product(*choices))


def test_the_table_covers_every_valid_pair():
    assert list(COLUMNS) == HEADER
    assert all(case.is_valid() and all(map(contains, COLUMNS.values(), case)) for case in CASES)
    every = {
        ((one, a), (other, b)) for one, other in combinations(COLUMNS, 2) for a in COLUMNS[one] for b in COLUMNS[other]
    }
    assert [pair for pair in sorted(every - pairs_in(CASES)) if can_run_together(dict(pair))] == []


def own_loss(out, rows):
    """It reads the log-probabilities, the entropy, the logits and a head."""
    values = (out.heads["value"][..., 0].square() + out.logits.sin().mean(-1)) * out.mask
    return plait.Loss(values.sum() - 0.3 * out.entropy.sum() - out.logprobs.sum(), out.mask.sum())


STEPS = [(ragged((23, 4, 21, 9, 9, 17, 3, 20), seed=1), None), (ragged((13, 2, 14), seed=2), own_loss)]
"""The first batch makes several micro-batches on each data rank, and the second leaves some ranks without a row."""
PICTURES = [(2, 0, 1, 1, 0, 3, 0, 1), (2, 0, 0)]
"""How many each of their rows has, in a case with images."""
IMAGE = VOCABULARY - 1


def with_pictures(batch, counts):
    ids, generator = batch["input_ids"].clamp(max=IMAGE - 1), torch.Generator().manual_seed(0)
    for row, count in zip(ids, counts, strict=True):
        row[2 : 2 + 4 * count] = IMAGE
    pixels = torch.randn(sum(counts), 3, 2 * PATCH, 2 * PATCH, generator=generator, dtype=torch.float64)
    labels = ids.masked_fill((batch["labels"] < 0) | (ids == IMAGE), -100)
    return batch | {"input_ids": ids, "labels": labels, "pixel_values": pixels}


def local_weights(engine):
    return [shard.value.detach().clone() for shard in engine._optimizer.shards]


def set_local_weights(engine, values):
    for shard, value in zip(engine._optimizer.shards, values, strict=True):
        shard.value.detach().copy_(value)


def measure_step(engine, batch, loss):
    """The clipped gradients are gathered as weights are, for which they take the weights' place for a moment."""
    update, clipped = engine._optimizer._update, []

    def record_and_update(grads, factor):
        values = [shard.value for shard in engine._optimizer.shards]
        clipped.extend(torch.zeros_like(own) if own.grad is None else own.grad * factor for own in values)
        update(grads, factor)

    with mock.patch.object(engine._optimizer, "_update", record_and_update):
        result = engine.step(batch, loss)
    weights = local_weights(engine)
    set_local_weights(engine, clipped)
    gradients = engine.full_state_dict()
    set_local_weights(engine, weights)
    return Measured(result.loss, result.grad_norm, gradients)


def train_engine(model, steps, checkpoint, **options):
    """Take both steps, then go back to the checkpoint between them and take the second again."""
    with logged_warnings() as warnings:
        engine = plait.Engine(model, clip=CLIP, precision="fp64", device="cpu", **options)
    first = measure_step(engine, *steps[0])
    engine.save(checkpoint)
    second = measure_step(engine, *steps[1])
    replicated, weights, unbroken = (
        assert_replicas_are_bit_equal(engine),
        engine.full_state_dict(),
        local_weights(engine),
    )

    engine.load(checkpoint)
    again = engine.step(*steps[1])
    assert (again.loss, again.grad_norm) == (second.loss, second.grad_norm)
    torch.testing.assert_close(local_weights(engine), unbroken, rtol=0, atol=0)
    return [first, second], weights, replicated, warnings


def train_reference(model, batches, heads, make_optimizer):
    assign_roles(model)
    set_role(heads["value"].weight, "head", heads["value"].weight.shape)
    named = {plait_name(name): parameter for name, parameter in named_parameters(model, heads).items()}
    optimizer, steps = make_optimizer(list(named.items())), []
    for batch, loss in batches:
        optimizer.zero_grad()
        value = reference_backward(model, batch, loss, heads)
        norm = torch.nn.utils.clip_grad_norm_(named.values(), CLIP).item()
        assert norm > 5 * CLIP
        gradients = {
            name: torch.zeros_like(own) if own.grad is None else own.grad.clone() for name, own in named.items()
        }
        steps.append(Measured(value, norm, gradients))
        optimizer.step()
    return steps, {name: parameter.detach() for name, parameter in named.items()}


def as_parameter(case):
    """2D to 3D tensor parallel and LoRA on eight ranks take most of the time. `make test` has 2D without offload."""
    is_slow = case.tensor in ("2.5d", "3d") or (case.tensor == "2d" and case.offload != "none")
    is_slow |= case.lora != OFF and prod(case.axes.values()) == MAX_RANKS
    return pytest.param(case, id=case.name(), marks=pytest.mark.slow if is_slow else ())


@pytest.mark.parametrize("case", list(map(as_parameter, CASES)))
def test_case(case, tmp_path):
    model, layout, heads = case.model(), case.layout(), {"value": torch.nn.Linear(24, 1, dtype=torch.float64)}
    reference, lora = copy.deepcopy(model), None
    quantize, optimizer = None if case.quantize == OFF else case.quantize, OPTIMIZERS[case.optimizer]
    if quantize:
        round_blocks(reference.get_decoder(), quantize)
    if case.images == "frozen":
        reference.model.vision_tower.requires_grad_(False)
    if case.lora != OFF:
        targets = ["q_proj", "o_proj"] if case.family == "mixtral" else "all-linear"
        lora = {"adapter": tmp_path / "adapter"}
        settings = {"use_dora": case.lora == "dora", "exclude_modules": ".*vision_tower.*" * (case.images == "frozen")}
        reference = make_peft_model(reference, lora["adapter"], target_modules=targets, **settings)
    options = {"layout": layout, "heads": heads, "lora": lora, "plan": case.edit_plan}
    options |= {"quantize": quantize, "optimizer": optimizer, "images": case.images != OFF}
    options |= {"train_vision": case.images == "trains"}

    steps, weights, replicated, warnings = on_ranks(
        layout.ranks, lambda: train_engine(model, case.steps(), tmp_path / "checkpoint", **options)
    )
    expected_steps, expected_weights = train_reference(reference, case.steps(), copy.deepcopy(heads), optimizer)
    for number, (measured, expected) in enumerate(zip(steps, expected_steps, strict=True), start=1):
        assert_same(measured, expected, TOLERANCES["fp64"], f"Step {number}")
    torch.testing.assert_close({name: weights[name] for name in expected_weights}, expected_weights, rtol=0, atol=1e-10)
    assert_all_is_sharded(warnings)
    if case.tensor != OFF or case.data == "2x2" or case.zero == "0":
        assert replicated
