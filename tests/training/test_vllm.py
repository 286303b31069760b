"""Runs whose samples come from a stand-in for vLLM."""

import os
import socket
import threading
from functools import partialmethod
from math import exp
from pathlib import Path

import pytest
import requests
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.errors import PlaitError, RankLost, Refusal
from plait.training.rl import timeout
from plait.training.rl.tools import Toolbox
from plait.training.rl.vllm.patches import PatchWriter
from plait.training.run.folder import RunFolder
from plait.training.setup import Setup
from tests.support.models import save_with_tokenizer
from tests.support.objectives import rollouts_in, run_of, weights_of, write_rows
from tests.support.parity import assert_bit_equal, on_ranks
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.runs import as_arguments, command, metrics_of, status_of
from tests.support.vllm_server import error, serving
from tests.training.test_tools import model, run_with_tools  # noqa: F401

GROUP = 3


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_with_tokenizer(folder, "llama", dtype=torch.float64, num_hidden_layers=2, tie_word_embeddings=False)


@pytest.fixture
def server(llama):
    with serving(llama) as stand_in:
        yield stand_in


def served(server, folder, objective="grpo"):
    settings = run_of(objective, server.folder, folder) | {f"{objective}.beta": 0, "generate.max_new_tokens": 3}
    return settings | {"rollout.server": server.url, "train.batch_size": 2, "output.loggers": []}


def updates_before_samples(server):
    """For each step's samples, how many transfers the server had had."""
    return [transfers for transfers, request in server.requests if request.n == GROUP][::2]


def column(run, name):
    return [line[name] for line in metrics_of(run)]


def lasting_metrics(run):
    passing = ("seconds", "peak_memory", "mfu", "sampling/wait_seconds", "sampling/transfer_bytes")
    return [{key: value for key, value in line.items() if key not in passing} for line in metrics_of(run)]


def test_the_next_step_is_sampled_during_the_update_and_corrected_for(server, tmp_path, monkeypatch):
    has_begun, is_updated, step = threading.Event(), threading.Event(), plait.Engine.step

    def hold_the_second_batch(route, body):
        if body.get("n") == GROUP and len(updates_before_samples(server)) == 1 and len(server.requests) >= 5:
            has_begun.set()
            assert is_updated.wait(60)

    def step_meanwhile(*arguments, **options):
        assert has_begun.wait(60)
        result = step(*arguments, **options)
        is_updated.set()
        return result

    server.on_request = hold_the_second_batch
    monkeypatch.setattr(plait.Engine, "step", step_meanwhile)
    run = plait.train(served(server, tmp_path))
    assert updates_before_samples(server) == [1, 1, 2]
    assert max(column(run, "sampling/transfer_difference")) < 1e-5
    assert not (run / "patches").exists()

    # The second step's samples come from the first weights, and it trains the second.
    old, new = (AutoModelForCausalLM.from_pretrained(server.folder, dtype=torch.float64) for _ in range(2))
    new.load_state_dict(server.history[1])
    tokenizer, losses, differences = tokenizer_of(server), [], []
    rows = rollouts_in(tmp_path)[1]
    rewards = torch.tensor([reward for _, _, reward in rows], dtype=torch.float64).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    for (prompt, tokens, _), advantage in zip(rows, advantages.flatten().tolist(), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt) + tokens])
        before, after = (each(ids).logits[0, -len(tokens) - 1 : -1].log_softmax(1) for each in (old, new))
        own = [(after - before)[place, token].item() for place, token in enumerate(tokens)]
        losses += [-advantage * min(exp(each), 3) for each in own]
        differences += map(abs, own)
    line = metrics_of(run)[1]
    assert line["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert line["sampling/logp_difference"] == pytest.approx(sum(differences) / len(differences), abs=1e-5)
    assert line["sampling/logp_difference"] > 0.01


def tokenizer_of(server):
    return AutoTokenizer.from_pretrained(server.folder)


def test_without_overlap_a_run_that_lost_its_server_resumes_to_the_same_weights(server, tmp_path):
    fresh = {"rollout.overlap": False}
    whole = plait.train(served(server, tmp_path / "whole") | fresh)
    assert updates_before_samples(server) == [1, 2, 3]
    assert max(column(whole, "sampling/logp_difference")) < 1e-5

    def die_in_the_third_transfer(route, body):
        if route == "/weight_checker" and len(server.history) == 5:
            raise ConnectionError

    server.on_request, settings = die_in_the_third_transfer, served(server, tmp_path / "broken") | fresh
    with pytest.raises(
        PlaitError, match=r"vLLM server at http://127\.0\.0\.1:\d+ can't be reached for /weight_checker"
    ):
        plait.train(settings)
    run = tmp_path / "broken/run"
    assert (RunFolder(run).saved_steps()[0], status_of(run)["status"], server.is_paused) == (2, "failed", True)
    server.on_request = lambda route, body: None
    plait.train(settings | {"rollout.vllm_importance_sampling_clip_max": 4})  # any of these may change
    assert_bit_equal(server.history[-1], server.history[2])
    assert_bit_equal(weights_of(run), weights_of(whole))
    assert lasting_metrics(run) == lasting_metrics(whole)


def test_a_slow_server_ends_the_run_saved(server, tmp_path, monkeypatch):
    release, request = threading.Event(), requests.Session.request

    def is_last_batch(body):
        return body and body.get("n") == GROUP and len(server.history) == 2

    def hang(route, body):
        if is_last_batch(body):
            release.wait(60)
            raise ConnectionError

    def with_a_faster_clock(*arguments, timeout, **options):
        return request(*arguments, timeout=timeout / 1000 if is_last_batch(options["json"]) else timeout, **options)

    server.on_request = hang
    monkeypatch.setattr(requests.Session, "request", with_a_faster_clock)
    with pytest.raises(PlaitError, match=r"hasn't answered /v1/completions within 120 seconds.*rollout\.timeout"):
        plait.train(served(server, tmp_path) | {"rollout.timeout": "2m"})
    release.set()
    assert RunFolder(tmp_path / "run").saved_steps() == [2]


def is_value(values):
    return not values.isnan().any()


FAULTS = {
    "a tensor": (lambda key, values: key.endswith("1.mlp.down_proj.weight"), r"no change for .*1\.mlp\.down_proj"),
    "part of a fused tensor": (lambda key, values: "k_proj.weight" in key and is_value(values), "no numbers"),
    "everything": (lambda key, values: True, "no change for"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_partial_transfer_of_a_tiny_update_ends_the_run(fault, server, tmp_path):
    is_lost, message = FAULTS[fault]
    server.loses = lambda key, values: bool(server.history) and is_lost(key, values)
    with pytest.raises(PlaitError, match=message):
        plait.train(served(server, tmp_path) | {"optimizer.lr": 1e-9})
    assert RunFolder(tmp_path / "run").saved_steps() == [1]


def test_a_server_that_computes_otherwise_ends_the_run(server, tmp_path):
    server.config.rms_norm_eps = 10.0
    with pytest.raises(PlaitError, match=r"log-probabilities are off by .*rollout\.max_logprob_difference"):
        plait.train(served(server, tmp_path))


def test_a_server_that_shortens_samples_ends_the_run(server, tmp_path):
    server.flags["max_new_tokens"] = 2
    with pytest.raises(PlaitError, match="cut a sample off after 2 of 16 tokens"):
        plait.train(served(server, tmp_path))


def test_files_that_fill_the_disk_make_way_for_the_checkpoint(server, tmp_path, monkeypatch):
    add, save, patches = PatchWriter.add, plait.Engine.save, tmp_path / "run/patches"

    def add_on_a_full_disk(writer, *arguments):
        if server.history:
            writer._sent.close()
            writer._sent = Path("/dev/full").open("r+b")  # noqa: SIM115
            writer._sent.write(b"0")
        add(writer, *arguments)

    def save_if_there_is_room(*arguments, **options):
        assert not patches.exists()
        return save(*arguments, **options)

    monkeypatch.setattr(PatchWriter, "add", add_on_a_full_disk)
    monkeypatch.setattr(plait.Engine, "save", save_if_there_is_room)
    with pytest.raises(PlaitError, match=r"The server's weights couldn't be written .* No space left"):
        plait.train(served(server, tmp_path))
    assert (RunFolder(tmp_path / "run").saved_steps(), server.is_paused) == ([1], False)


def test_an_objectives_own_temperature_needs_it_in_the_log_probabilities(server, tmp_path, monkeypatch):
    monkeypatch.setattr(Setup, "rollouts", partialmethod(Setup.rollouts, temperature=0.5))
    with pytest.raises(Refusal, match="--logprobs-mode processed_logprobs"):
        plait.train(served(server, tmp_path))


def test_a_server_that_was_restarted_ends_the_run(server, tmp_path):
    def restart(route, body):
        if body.get("n") == GROUP:
            server.label = "default"

    server.on_request = restart
    with pytest.raises(PlaitError, match="no longer has this run's weights"):
        plait.train(served(server, tmp_path))


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1. That lets anyone"),
        ({"backend": "nccl"}, {}, "--weight-transfer-config"),
        ({"api_key": "other"}, {}, "401: Unauthorized. Set VLLM_API_KEY"),
        ({"quantization": "fp8"}, {}, "quantized weights"),
        ({"max_model_len": 32}, {}, "data.max_length=32"),
        ({}, {"generate.temperature": 0.5}, "--logprobs-mode processed_logprobs"),
        ({}, {"generate.temperature": 0.5, "generate.top_k": 5}, "Drop the temperature or the others"),
        ({"logprobs_mode": "processed_logprobs"}, {"generate.top_p": 0.5}, "without --logprobs-mode"),
        ({}, {"rollout.folder": f"{__file__}/shared"}, "rollout.folder=.* can't be written to: Not a directory"),
        ({}, {"generate.top_p": 7}, "with 400"),
        ({}, {"generate.no_repeat_ngram_size": 2}, "generate.no_repeat_ngram_size can't be used with rollout.server"),
        ({}, {"tokenizer.add_tokens": [f"<{number}>" for number in range(40)]}, "its vocab_size is 301"),
        ({}, {"train.objective": "sft", "grpo": None, "data.columns.text": "Prompt"}, "draws no samples"),
    ],
)
def test_refusals_before_weights_load(flags, settings, message, server, tmp_path, monkeypatch):
    server.flags |= flags
    monkeypatch.setattr("plait.training.setup.build_engine", None)
    with pytest.raises(Refusal, match=message):
        plait.train(served(server, tmp_path) | settings)
    assert not (tmp_path / "run").exists()


def test_another_model_a_closed_port_and_images_are_refused(server, gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("plait.training.setup.build_engine", None)
    other = served(server, tmp_path) | {"model.name": str(gpt2_folder)}
    with pytest.raises(Refusal, match=r"serves .*llama.*, and not model\.name="):
        plait.train(other)
    server.flags["served_model_name"] = str(gpt2_folder)
    with pytest.raises(Refusal, match="its model_type is llama, and this run's is gpt2"):
        plait.train(other)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Refusal, match=r"can't be reached .*refused\. Check rollout\.server"):
            plait.train(other | {"rollout.server": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    save_toy("gemma3", tmp_path / "gemma3", torch.float64)
    draw_picture(path=tmp_path / "0.png")
    row = {"prompt": [{"role": "user", "content": [{"type": "image"}]}], "images": ["0.png"], "wanted": 1}
    images = {"model.name": str(tmp_path / "gemma3"), "data.train": write_rows(tmp_path / "images.jsonl", [row])}
    with pytest.raises(Refusal, match=r"rollout\.server can't sample for rows with images"):
        plait.train(other | images)


def test_credentials_reach_no_message_and_no_file(server, tmp_path, monkeypatch):
    secret, settings = "swordfish", served(server, tmp_path)
    for url in (server.url.replace("//", f"//me:{secret}@"), f"{server.url}/?key={secret}", f"{server.url}/{secret}"):
        result = command("train", *as_arguments(settings | {"rollout.server": url}))
        assert (result.exit_code, secret in result.output, "VLLM_API_KEY" in result.output) == (2, False, True)

    def quote_the_key(route, body):
        if body.get("n") == GROUP and len(server.history) == 2:
            raise error(500, f"Bearer {secret} has\x1b failed")

    monkeypatch.setitem(os.environ, "VLLM_API_KEY", secret)
    server.flags["api_key"], server.on_request = secret, quote_the_key
    result = command("train", *as_arguments(settings))
    assert (result.exit_code, secret in result.output, "\x1b f" in result.output) == (1, False, False)
    assert "<hidden>" in (tmp_path / "run/status.json").read_text()
    assert not [
        file for file in (tmp_path / "run").rglob("*") if file.is_file() and secret.encode() in file.read_bytes()
    ]


def test_options_evaluations_and_skipped_steps_in_ppo(server, tmp_path):
    options = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5, "min_new_tokens": 2}
    settings = served(server, tmp_path, "ppo") | {f"generate.{name}": value for name, value in options.items()}
    settings |= {"generate.suppress_tokens": [7], "train.skip_steps": [2], "train.eval_every": 1, "train.steps": 4}
    settings |= {"data.eval": write_rows(tmp_path / "eval.jsonl", [{"Prompt": "on the", "wanted": 1}])}
    run = plait.train(settings | {"rollout.folder": str(tmp_path / "shared")})
    asked = [(transfers, request) for transfers, request in server.requests[1:] if request.top_k]
    evaluated = tokenizer_of(server).encode("on the")
    assert [transfers for transfers, request in asked if request.prompt == evaluated] == [1, 2, 2, 3, 4]
    assert [transfers for transfers, request in asked if request.prompt != evaluated] == [1, 1, 2, 2, 2, 2]
    assert_bit_equal(server.weights, load_file(run / "model/model.safetensors"))
    wanted = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5, "min_tokens": 2, "temperature": 1}
    wanted |= {"logit_bias": {"7": -100}, "stop_token_ids": settings["generate.eos_token_id"], "ignore_eos": True}
    assert all(request.model_dump(include=set(wanted)) == wanted for _, request in asked)
    assert len({request.seed for _, request in asked}) == 7
    differences = [line.get("sampling/logp_difference") for line in metrics_of(run)]
    assert max(differences[0], differences[2]) < 1e-5 < differences[3]
    assert not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"data": 2, "zero": 3}, marks=pytest.mark.slow),
        pytest.param({"tensor": 2, "pipeline": 2}, marks=pytest.mark.sweep),
    ],
)
def test_ranks_train_as_one_process_does_and_save_when_the_server_dies(layout, server, tmp_path):
    alone = plait.train(served(server, tmp_path / "alone") | {"model.lora": True})
    settings = served(server, tmp_path / "ranks") | {"model.lora": True, "layout": layout}

    def die(route, body):
        if body.get("n") == GROUP and len(server.history) == 6:
            raise ConnectionError

    def train():
        with pytest.raises(PlaitError, match="can't be reached for /v1/completions"):
            plait.train(settings | {"train.steps": 4})

    server.on_request = die
    on_ranks(plait.Layout(**layout).ranks, train)
    run = tmp_path / "ranks/run"
    assert lasting_metrics(run) == [pytest.approx(line, abs=1e-6) for line in lasting_metrics(alone)]
    assert RunFolder(run).saved_steps()[0] == 3


@pytest.mark.slow
def test_tools_run_ahead_and_an_environment_that_hangs_there_ends_the_run_saved(model, tmp_path, monkeypatch):  # noqa: F811
    settings = run_with_tools("grpo", model, tmp_path) | {"data.eval": None, "grpo.beta": 0, "output.loggers": []}
    settings |= {"train.steps": 3, "grpo.group_size": 2, "grpo.max_turns": 2}
    release, reset, batches = threading.Event(), Toolbox.reset, []

    def hang_in_the_third_batch(toolbox, rows):
        batches.append(rows)
        if len(batches) == 3:
            monkeypatch.setattr(timeout, "_TIMEOUT_SHARE", 1e-4)
            monkeypatch.setattr(timeout, "_SECONDS_TO_GIVE_WAY", 0)
            monkeypatch.setattr(toolbox._idle[-1], "reset", lambda **row: release.wait(60) and None)
        return reset(toolbox, rows)

    monkeypatch.setattr(Toolbox, "reset", hang_in_the_third_batch)
    with serving(model) as server, pytest.raises(RankLost, match="reset hangs"):
        plait.train(settings | {"rollout.server": server.url, "generate.temperature": 1.0})
    release.set()
    first, second = metrics_of(tmp_path / "run")
    assert first["sampling/logp_difference"] < 1e-5 < second["sampling/logp_difference"]
    assert min(first["reward/results"], second["reward/results"]) > 0
    assert {transfers for transfers, request in server.requests[1:] if request.logit_bias} == {1}
    assert RunFolder(tmp_path / "run").saved_steps()[0] == 2


@pytest.mark.parametrize(
    "share", [pytest.param(1.0, marks=pytest.mark.slow), pytest.param(0.5, marks=pytest.mark.sweep)]
)
def test_a_student_with_other_weights_than_the_servers_distils_on_its_samples(share, server, tmp_path):
    settings = run_of("distill", server.folder, tmp_path) | {"distill.on_policy": share, "distill.temperature": 0.7}
    run = plait.train(settings | {"rollout.server": server.url, "generate.max_new_tokens": 2, "train.batch_size": 2})
    asked = [transfers for transfers, request in server.requests if request.temperature == 0.7]
    assert asked == ([1, 1, 1, 1, 2, 2] if share == 1 else [1, 1])
    assert metrics_of(run)[1]["sampling/transfer_difference"] < 1e-5


def test_a_plan_needs_no_server_and_leaves_its_sampling_out(server, tmp_path):
    server.on_request = None
    result = command("plan", *as_arguments(served(server, tmp_path)), "--ranks", 1)
    assert (result.exit_code, "rollout.server samples" in result.output) == (0, True)
    assert "KV cache" not in result.output and "% sampling" not in result.output
