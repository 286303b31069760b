"""`accuracy` and `mfu` in a run's metrics, and what a run says as it starts."""

import json
import logging
import re
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.config.hardware import gpu_named
from plait.engine.engine import count_flops, count_parameters
from plait.engine.loss import Result
from plait.resolve import peak_flops
from plait.training.monitor import utilization
from plait.training.monitor.step_metrics import metrics_line
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import adamw, on_ranks
from tests.support.runs import metrics_of, small_run

LENGTH = 12


def counted_by_torch(model):
    """For one row whose tokens but the first are targets. Half of attention is masked, which torch counts too."""
    model.set_attn_implementation("eager")
    ids = torch.randint(90, (1, LENGTH))
    with FlopCounterMode(display=False) as counter:
        hidden = model.model(ids).last_hidden_state
        model.lm_head(hidden[0, :-1]).sum().backward()
    counts = counter.get_flop_counts()
    rotary = sum(sum(own.values()) for name, own in counts.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - rotary - (counts["Global"][torch.ops.aten.bmm] - rotary) / 2


def flops_of_a_step(model, batch=None, **options):
    engine = plait.Engine(model, optimizer=adamw, **options)
    engine.step(batch or {"input_ids": torch.randint(90, (1, LENGTH))})
    return count_flops(engine)


def test_a_steps_flops_are_those_that_torch_counts():
    model = tiny("llama")
    assert flops_of_a_step(model) == counted_by_torch(model)
    frozen = ["model.embed_tokens.*", "model.layers.0.*", "lm_head.*"]
    flops = flops_of_a_step(model, freeze=frozen)
    for module in (model.model.embed_tokens, model.model.layers[0], model.lm_head):
        module.requires_grad_(False)
    assert flops == counted_by_torch(model)


def test_lora_needs_no_gradients_of_frozen_weights():
    model, rank = tiny("llama"), 2
    layers = [own for own in model.model.layers.modules() if isinstance(own, torch.nn.Linear)]
    weights, adapters = (sum(map(size, layers)) for size in (lambda own: own.weight.numel(), adapter_size(rank)))
    saved = 2 * (LENGTH * weights + (LENGTH - 1) * model.lm_head.weight.numel())
    assert flops_of_a_step(model, lora={"rank": rank}) == flops_of_a_step(model) - saved + 6 * LENGTH * adapters
    engine = plait.Engine(model, optimizer=adamw, lora={"rank": rank})
    assert count_parameters(engine) == (adapters, model.num_parameters() + adapters)


def adapter_size(rank):
    return lambda layer: rank * (layer.in_features + layer.out_features)


def test_only_the_chosen_experts_count():
    one, two = (tiny("mixtral", num_experts_per_tok=active) for active in (1, 2))
    in_experts = sum(own.numel() for name, own in one.named_parameters() if ".experts." in name)
    assert flops_of_a_step(two) - flops_of_a_step(one) == 6 * LENGTH * in_experts / one.config.num_local_experts


def test_the_layout_does_not_change_the_flops():
    model, batch = tiny("gemma2"), ragged()
    layout = Layout(data=2, recompute=1, micro_batch_tokens=32)
    assert on_ranks(2, lambda: flops_of_a_step(model, batch, layout=layout)) == flops_of_a_step(model, batch)


def test_a_part_of_an_epoch_is_counted_in_rows(gpt2_folder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "plait")
    plait.train(small_run(gpt2_folder, tmp_path) | {"train.steps": 4})
    assert "4 steps of 4 rows, which is 1.4 epochs" in caplog.text


def test_a_run_logs_accuracy_and_mfu_and_says_what_lies_ahead(gpt2_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(utilization, "peak_flops", lambda device, dtype: 1e9)
    caplog.set_level(logging.INFO, "plait")
    settings = small_run(gpt2_folder, tmp_path) | {"train.batch_size": 10, "train.steps": 6}
    lines = metrics_of(run := plait.train(settings | {"data.eval": settings["data.train"], "train.eval_every": 1}))
    # Each step has all rows, so its accuracy is that of the evaluation before it.
    before = [json.loads((run / "baseline.json").read_text()), *lines[:-1]]
    assert [line["accuracy"] for line in lines] == pytest.approx([line["eval_accuracy"] for line in before])
    assert lines[-1]["accuracy"] > lines[0]["accuracy"]
    # The evaluations between the steps don't count.
    flops, size = (
        [line["mfu"] * line["seconds"] * 1e9 for line in lines],
        AutoModelForCausalLM.from_pretrained(gpt2_folder).num_parameters(),
    )
    assert flops == pytest.approx([flops[0]] * 6) and 3 < flops[0] / size / lines[0]["tokens"] < 7
    assert f"Parameters: {size:,} trainable of {size:,} (100%)." in caplog.text
    assert f"6 steps of 10 rows, which is 6 epochs and about {6 * lines[0]['tokens']:,} tokens." in caplog.text
    assert len(re.findall(r"Expected end: .*\d\d:\d\d \(in 0:00:\d\d\)", caplog.text)) == 1


def test_a_reference_counts_its_forward_pass(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(utilization, "peak_flops", lambda device, dtype: 1)
    settings = small_run(gpt2_folder, tmp_path) | {"train.steps": 1, "layout.share_prefixes": False}
    (tmp_path / "rows.jsonl").write_text('{"prompt": "the cat", "chosen": " sat", "rejected": " on the mat"}\n')
    flops = []
    for name, own in enumerate([{}, {"dpo.loss_type": "simpo"}]):
        (line,) = metrics_of(
            plait.train(settings | own | {"train.objective": "dpo", "output.dir": tmp_path / str(name)})
        )
        flops.append(line["mfu"] * line["seconds"])
    assert flops[0] == pytest.approx(flops[1] * 4 / 3)


def test_an_objectives_own_accuracy_stays():
    result = Result(1.0, 2, 3, {}, accuracy=0.25)
    assert metrics_line(1, result, 1, 1)["accuracy"] == 0.25
    assert metrics_line(1, replace(result, metrics={"accuracy": 0.5}), 1, 1)["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("title", "name"),
    [
        *(("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100"), ("NVIDIA A100 80GB PCIe", "a100")),
        *(("NVIDIA L4", "l4"), ("NVIDIA L40S", None), ("NVIDIA H100 PCIe", None), ("NVIDIA H200 NVL", None)),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_gpu_is_known_only_by_its_whole_name(title, name):
    assert getattr(gpu_named(title), "name", None) == name


def test_the_rate_of_a_cpu_is_measured_once_and_draws_no_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    monkeypatch.setattr(peak_flops, "_SECONDS_A_TRIAL", 0)
    monkeypatch.setattr(peak_flops, "_measured", peak_flops._measured.__wrapped__)  # as in a new process
    state, rate = torch.get_rng_state(), peak_flops.peak_flops(torch.device("cpu"), torch.float32)
    assert 1e8 < rate < 1e14 and torch.equal(state, torch.get_rng_state())
    assert peak_flops.peak_flops(torch.device("cpu"), torch.float32) == rate


def test_the_rate_of_a_busy_cpu_leaves_out_the_time_that_others_take(monkeypatch):
    ticks = count()
    clocks = SimpleNamespace(perf_counter=lambda: next(ticks), process_time=iter([0, 0.5]).__next__)
    monkeypatch.setattr(peak_flops, "time", clocks)
    monkeypatch.setattr(peak_flops.threads, "processors", lambda: 1)
    assert peak_flops._undisturbed(lambda: None, torch.device("cpu")) == 0.25  # of two tries that have taken 1 s each
