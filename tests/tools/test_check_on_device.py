"""`plait check --on-device` without GPUs: on CPU ranks, under torchrun, and with ranks that crash or hang."""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import plait
from plait import Layout
from plait.tools.check.on_device.tiny_model import make_wide_tiny_model
from tests.support.marks import sweep_except
from tests.support.models import tiny_config
from tests.support.runs import TORCHRUN, command, kill_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

PLANS = """
import time
import torch.distributed as dist
from plait.parallel import fsdp

def crash(plan):
    def fail(*_, **__):
        raise RuntimeError("an illegal memory access was encountered")

    if dist.get_rank() == 1:
        fsdp.DataParallel.before_backward = fail

def hang(plan):
    if dist.get_rank() == 1:
        fsdp.DataParallel.before_backward = lambda *_, **__: time.sleep(600)

def average(plan):
    stock = fsdp._set_collectives
    fsdp._set_collectives = lambda unit, on_cpu: (stock(unit, on_cpu), unit.set_gradient_divide_factor(2.0))
"""


@pytest.fixture
def folder(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "plans.py").write_text(PLANS)
    return tmp_path / "model"


@pytest.mark.parametrize("precision", sweep_except(["bf16", "fp16", "fp32", "fp64"], "bf16"))
def test_on_the_cpu_it_says_so_and_shows_each_limit(precision, folder):
    words = "train.device=cpu", f"train.precision={precision}", "layout.data=2", "model.freeze=model.layers.1"
    done = command("check", f"model.name={folder}", *words, "--on-device")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert done.exit_code == 0, done.output
    assert "It ran on 2 CPU ranks, as train.device=cpu asks." in done.stdout
    assert ["packing", "on"] in lines
    assert ["flash_attention", "off", "it", "is", "for", "GPUs"] in lines
    assert len({len(start) for start in re.findall(r"^  \w+ +(?=on\b|off\b)", done.stdout, re.MULTILINE)}) == 1
    assert [line[0] for line in lines[-5:]] == ["error", "loss", "gradients", "norm", "OK:"]
    assert all(float(error) < float(limit) for _, error, _, limit, *_ in lines[-4:-1])


def test_a_plans_own_splits_follow_the_tiny_models_fewer_heads(tmp_path):
    def split_attention(plan):
        attention = "model.layers.1.self_attn"
        for name, heads in {"q_proj": 12, "k_proj": 4, "v_proj": 4}.items():
            plan[f"{attention}.{name}"].split("weight", dim=0, heads=heads, queries=12)
        plan[f"{attention}.o_proj"].split("weight", dim=1, heads=12)
        plan[attention].sync("input", "backward").sync("output", "forward")

    tiny_config("mistral", num_attention_heads=12, num_key_value_heads=4, head_dim=4).save_pretrained(tmp_path)
    verdict = plait.check(tmp_path, layout=Layout(data=1, tensor=2), plan=split_attention, device="cpu", on_device=True)
    assert verdict, verdict
    assert verdict.limits["gradients"] < 1e-3


@pytest.mark.parametrize(("family", "width"), [("qwen2", 128), ("gpt_neox", 96), ("gemma3_text", 256)])
def test_the_tiny_model_keeps_the_width_of_the_heads_and_the_vocabulary(family, width):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=5000))
    small = make_wide_tiny_model(model, [], tensor_ranks=1, is_varlen=True, keeps_dropout=False)
    config = small.model.config
    assert getattr(config, "head_dim", config.hidden_size // config.num_attention_heads) == width
    assert (len(small.model.get_output_embeddings().weight), small.shortfall) == (5000, None)
    assert small.model.num_parameters() < 4_000_000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.device=cuda", "layout.data=64"], "needs 64 GPU(s) on this machine"),
        (["train.device=cpu", "layout.data=64"], "Start it under torchrun"),
    ],
    ids=["no GPUs", "too many CPU ranks"],
)
def test_a_layout_that_this_machine_cannot_run_is_refused(words, message, folder):
    done = command("check", f"model.name={folder}", *words, "--on-device")
    assert done.exit_code == 2
    assert message in done.stderr


def test_a_node_whose_gpus_are_invisible_does_not_pass(folder, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    done = command("check", f"model.name={folder}", "--on-device")
    assert (done.exit_code, "CUDA_VISIBLE_DEVICES" in done.stderr) == (2, True)


@pytest.mark.parametrize("fault", sweep_except(["crash", "hang"], "crash"))
def test_a_rank_that_crashes_or_hangs_fails_the_check(fault, folder):
    recipe = {"model.name": folder, "model.plan": f"{folder.parent}/plans.py:{fault}", "train.hang_timeout": "10s"}
    verdict = plait.check(recipe, layout=Layout(data=2), device="cpu", on_device=True)
    assert {"crash": "an illegal memory access", "hang": "ank 1"}[fault] in verdict.first_difference


@pytest.mark.parametrize("fault", sweep_except([None, "average", "crash"], "average"))
def test_two_machines_give_one_report(fault, folder, tmp_path):
    """Each has a folder of its own for temporary files, and only the first has the model."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["model.name=model", "train.device=cpu", "model.lora=true", "--on-device", "--json"]
    words += [f"model.plan={tmp_path}/plans.py:{fault}"] * bool(fault)
    with ExitStack() as stack:
        agents = []
        for number in range(2):
            own = tmp_path / f"machine{number}"
            own.mkdir()
            torchrun = [*TORCHRUN, "--nnodes=2", f"--node-rank={number}", f"--rdzv-endpoint=127.0.0.1:{port}"]
            environment = os.environ | {"TMPDIR": str(own), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
            place = own if number else tmp_path
            agents.append(
                subprocess.Popen([*torchrun, "-m", "plait", "check", *words], cwd=place, env=environment, **pipes)
            )
            stack.callback(kill_all, agents[-1])
        said = [agent.communicate(timeout=240) for agent in agents]
    assert [agent.returncode for agent in agents] == [int(bool(fault))] * 2, said
    (report,) = (json.loads(output) for output, _ in said if output)
    assert report["ok"] == (not fault)
    assert report["fast_paths"]["packing"]["on"]
    assert {"average": "0.5 times", "crash": "an illegal memory access"}.get(fault, "") in str(
        report["first_difference"]
    )
