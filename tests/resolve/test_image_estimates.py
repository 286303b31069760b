"""What the estimate counts of a vision tower, against what a step really holds and multiplies."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForImageTextToText

from plait import Layout
from plait.config.layout import format_bytes
from plait.data.images.rows import LoadedImages
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.models.vision import by_token
from plait.parallel.pipeline.partition import layer_costs, stage_starts
from plait.plan.plan import split_points
from plait.resolve.auto_layout import warn_if_too_large
from plait.resolve.memory import peak
from plait.resolve.memory.peak import estimate_peak_memory, estimate_rank_memory
from plait.resolve.memory.workload import BatchStats, ImageStats, Workload, estimate_micro_batches
from plait.resolve.model import ModelSpec
from plait.resolve.resolve import DeviceSpec, Resolver
from tests.support.live_bytes import peak_of_a_step
from tests.support.marks import sweep_except
from tests.support.parity import on_ranks
from tests.support.vision import IMAGE, MERGE, PATCH, VISION, draw_rows

SIDE = 8
"""An image has this many tokens a side, and four patches for each token."""
WIDE = {"hidden_size": 96, "intermediate_size": 256}
FIXED = WIDE | {"num_hidden_layers": 3, "image_size": SIDE * MERGE * PATCH}
TOWERS = {
    "qwen2_5_vl": WIDE | {"depth": 3, "window_size": 32},
    "qwen3_vl": WIDE | {"depth": 3},
    "gemma3": FIXED,
    "gemma4_e2b": WIDE | {"num_hidden_layers": 3, "head_dim": 48},
    "llava": FIXED | {"image_size": SIDE * PATCH, "num_hidden_layers": 6},
    "mistral3": FIXED | {"head_dim": 48},
    "idefics3": FIXED,
}
"""They outweigh their decoders, in weights and in activations."""


def scaled_model(name):
    settings = copy.deepcopy(VISION[name])
    settings["vision_config"] |= TOWERS[name]
    settings["text_config"] |= {"max_position_embeddings": 256}
    settings |= {"mm_tokens_per_image": SIDE**2} if name == "gemma3" else {}
    settings |= {"vision_feature_layer": -1} if name == "llava" else {}  # or one block in six would never train
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings))


def one_image(name):
    side = TOWERS[name].get("image_size")
    if name in ("gemma3", "llava", "idefics3"):
        return {"pixel_values": torch.randn(*[1] * (1 + (name == "idefics3")), 3, side, side)}
    return draw_rows(name, [[(SIDE, SIDE)]])[0].images


class Lazy(LoadedImages):
    """It takes memory only once it is loaded."""

    def load(self):
        return {key: own.clone() for key, own in self.inputs.items()}

    def identity(self):
        return 0


def rows_and_workload(name, count):
    ids, images = torch.tensor([5, 6, 7, 8, *[IMAGE] * SIDE**2, *range(9, 21)]), one_image(name)
    rows = BatchStats(count, len(ids), len(ids), targets=0.2, images=ImageStats.like([SIDE**2], [len(ids)]))
    batch = {"input_ids": ids.repeat(count, 1), "image_inputs": [Lazy(images) for _ in range(count)]}
    return batch, Workload(rows, images=images)


@dataclass
class Case:
    name: str
    layout: Layout
    options: dict
    rows: int = 2
    """In a micro-batch. More than 16 make several calls of the tower."""


TRAINED = {"train_vision": True}
CASES = {
    **{f"{name} frozen": Case(name, Layout(), {}, 8) for name in TOWERS},
    **{f"{name} trained": Case(name, Layout(), TRAINED) for name in TOWERS},
    **{f"{name} recomputed": Case(name, Layout(recompute=1), TRAINED, 8) for name in TOWERS},
    "half recomputed": Case("llava", Layout(recompute=0.5), TRAINED, 4),
    "several calls": Case("idefics3", Layout(), {}, 40),
    "several trained calls": Case("idefics3", Layout(recompute=1), TRAINED, 40),
    "weights outweigh": Case("llava", Layout(recompute=1), TRAINED, 1),
    "zero 1": Case("llava", Layout(data=2, zero=1, recompute=1), TRAINED, 1),
    "zero 2": Case("llava", Layout(data=2, zero=2, recompute=1), TRAINED, 1),
    "zero 3": Case("llava", Layout(data=2, zero=3, recompute=1), TRAINED, 1),
    "zero 3 frozen": Case("llava", Layout(data=2, zero=3), {}, 1),
    "tensor": Case("llava", Layout(tensor=2, recompute=1), TRAINED, 1),
    "more tensor ranks": Case("llava", Layout(tensor=4, recompute=1), TRAINED, 1),
    "sequence": Case("llava", Layout(tensor=2, sequence_parallel=True, recompute=1), TRAINED, 1),
    "context": Case("qwen2_5_vl", Layout(context=2), TRAINED),
    "1f1b": Case("qwen3_vl", Layout(pipeline=2), TRAINED),
    "1f1b frozen": Case("qwen3_vl", Layout(pipeline=2), {}, 4),
    "gpipe": Case("idefics3", Layout(pipeline=2, pipeline_schedule="gpipe"), TRAINED),
    "interleaved": Case("idefics3", Layout(pipeline=2, pipeline_schedule="interleaved"), TRAINED),
    "offload": Case("llava", Layout(offload="parameters", recompute=1), TRAINED, 1),
    "bf16": Case("qwen2_5_vl", Layout(data=2, zero=3), TRAINED | {"precision": "bf16"}),
    "lora": Case("idefics3", Layout(), {"lora": {"rank": 8}}, 4),
    "lora on the tower": Case("idefics3", Layout(recompute=1), TRAINED | {"lora": {"rank": 32}}),
    "qlora": Case("llava", Layout(), {"lora": {"rank": 8}, "quantize": "nf4"}, 1),
    "qlora on the tower": Case("llava", Layout(), TRAINED | {"lora": {"rank": 8}, "quantize": "nf4"}, 1),
}


def live_and_estimated(folder, case):
    """Of the first rank, which has the tower."""
    micro_batches = 4 if case.layout.pipeline > 1 else 1 + (case.rows < 8)
    batch, workload = rows_and_workload(case.name, case.rows * micro_batches * (case.layout.data or 1))
    layout = replace(case.layout, micro_batch_tokens=case.rows * workload.rows.longest)
    config = EngineConfig(model=folder, layout=layout, device="cpu", optimizer=torch.optim.Adam, **case.options)
    resolved = config.resolve(workload)
    engine, live = peak_of_a_step(config, resolved, batch)
    micro = estimate_micro_batches(workload.rows, engine.layout)
    memory = estimate_rank_memory(resolved.stats, engine.layout, micro, None, 0)
    assert not resolved.stats.tower.failure
    return live, sum(memory.tensors) + memory.host


@pytest.mark.parametrize("case", sweep_except(CASES, "idefics3 frozen", "qwen2_5_vl recomputed"))
def test_the_estimate_is_near_the_bytes_of_live_tensors(case, tmp_path):
    scaled_model(CASES[case].name).save_pretrained(tmp_path)
    live, estimated = on_ranks(CASES[case].layout.ranks, live_and_estimated, tmp_path, CASES[case])
    assert estimated == pytest.approx(live, rel=0.15)


def test_the_copies_that_the_first_tensor_rank_sends_count_only_up_to_a_bucket(monkeypatch):
    workload, layout = rows_and_workload("llava", 1)[1], Layout(data=1, tensor=8, zero=0, recompute=1)
    stats = resolver_of(scaled_model("llava"), workload, train_vision=True).stats
    micro = estimate_micro_batches(workload.rows, layout)
    tower = 4 * stats.by_pipeline_rank(layout)[0].vision.replicated

    def estimated(bucket):
        monkeypatch.setattr(peak, "BROADCAST_BYTES", bucket)
        return sum(estimate_rank_memory(stats, layout, micro, None, 0).tensors)

    assert estimated(100 * tower) - estimated(6 * tower) == pytest.approx(tower, abs=2)


def resolver_of(model, workload, **options):
    return Resolver(ModelSpec(model, images=True, **options), workload, DeviceSpec("cpu", "fp32"))


@pytest.mark.parametrize("train_vision", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("name", sweep_except(TOWERS, "qwen2_5_vl"))
def test_the_dry_pass_counts_the_multiplications_of_a_real_one(name, train_vision):
    model, (_, workload) = scaled_model(name), rows_and_workload(name, 1)
    stats = resolver_of(model, workload, train_vision=train_vision).stats
    for key, parameter in stats.model.named_parameters():
        model.get_parameter(key).requires_grad_(parameter.requires_grad)
    model.set_attn_implementation("eager")  # whose products the counter sees
    with FlopCounterMode(display=False) as forward:
        output = model.model.get_image_features(**workload.images, return_dict=True)
    with FlopCounterMode(display=False) as backward:
        sum(by_token(own).sum() for own in (output.pooler_output, *output.get("deepstack_features", ()))).backward()
    work, flops = stats.tower.work, 2 * SIDE**2
    assert flops * (work.products + work.attention) == pytest.approx(forward.get_total_flops(), rel=0.01)
    fused_over_eager = 5 / 4
    counted = work.backward_products + work.backward_attention / fused_over_eager
    assert flops * counted == pytest.approx(backward.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("name", sweep_except(TOWERS, "gemma4_e2b"))
def test_without_data_a_made_up_image_stands_in(name):
    model, (_, workload) = scaled_model(name), rows_and_workload(name, 1)
    state = torch.get_rng_state()
    real, made_up = (resolver_of(model, own).stats.tower for own in (workload, Workload()))
    assert made_up.work.products == pytest.approx(real.work.products, rel=0.15)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tower_that_reads_its_activations_is_counted_by_its_weights():
    stats = resolver_of(scaled_model("llava"), rows_and_workload("llava", 1)[1]).stats
    tower = stats.model.model.vision_tower
    tower.register_forward_hook(lambda module, args, output: bool(output.last_hidden_state.sum()) and None)
    assert "meta" in stats.tower.failure
    assert stats.tower.work.products > sum(own.numel() for own in tower.parameters())


def test_a_run_that_does_not_fit_is_told_to_freeze_the_tower_or_to_shrink_the_images(caplog):
    model, (_, workload) = scaled_model("idefics3"), rows_and_workload("idefics3", 64)
    layout = Layout(data=1, zero=0, recompute=0, tile_tokens=0, micro_batch_tokens=64 * workload.rows.longest)
    frozen = resolver_of(model, workload).stats
    needed = estimate_peak_memory(frozen, layout, estimate_micro_batches(workload.rows, layout)).peak
    trained = resolver_of(model, replace(workload, train_vision=True), train_vision=True).stats
    warn_if_too_large(layout, trained, int(1.2 * needed))
    assert f"With model.train_vision=false, it would need about {format_bytes(needed)}." in caplog.text
    assert "data.image_processor" in caplog.text


def tower_calls_by_rank(folder, zero):
    """Two of the rows have an image, and balancing by tokens alone would put both on one rank."""
    lengths, images = [100, 70, 70, 40], one_image("idefics3")
    ids = torch.full((4, 100), 5)
    ids[1:3, 2 : 2 + SIDE**2] = IMAGE
    mask = (torch.arange(100) < torch.tensor(lengths)[:, None]).long()
    batch = {"input_ids": ids, "attention_mask": mask, "image_inputs": [None, Lazy(images), Lazy(images), None]}
    config = EngineConfig(model=folder, layout=Layout(data=2, zero=zero), device="cpu", optimizer=torch.optim.Adam)
    batcher = build_engine(config, config.resolve())._runner.batcher
    blind = replace(batcher, packing=replace(batcher.packing, cost=replace(batcher.packing.cost, image_token=0)))
    return [sorted(len(own.split(batch, 2, rank, False).images) for rank in range(2)) for own in (blind, batcher)]


@pytest.mark.parametrize("zero", sweep_except([1, 3], 1))
def test_data_ranks_share_the_towers_work(zero, tmp_path):
    scaled_model("idefics3").save_pretrained(tmp_path)
    assert on_ranks(2, tower_calls_by_rank, tmp_path, zero) == [[0, 2], [1, 1]]


def test_the_first_stage_gets_fewer_layers_only_if_the_rows_are_known_to_have_images():
    model, layout = scaled_model("idefics3"), Layout(data=1, pipeline=2)
    unknown, with_images = (resolver_of(model, own) for own in (Workload(), rows_and_workload("idefics3", 8)[1]))
    assert stage_starts(layer_costs(unknown.hf_model), layout) == (0, 2)
    for resolver, layers in ((unknown, 2), (with_images, 1)):
        assert split_points(resolver.make_plan(layout)) == [f"model.text_model.layers.{layers}"]
        first, second = resolver.stats.by_pipeline_rank(layout).values()
        assert first.blocks.calls == layers * first.block.calls
        assert first.vision.frozen > 0
        assert second.vision is None
