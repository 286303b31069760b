"""Wherever shapes vary, SDPA may not choose cuDNN, and the caller's own setting is left as it was."""

import pytest
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import plait
from plait import Layout
from plait.kernels.attention import VARLEN_ATTENTION
from plait.resolve.probe import probe
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from tests.support.batches import ragged
from tests.support.generation import prompts
from tests.support.models import tiny
from tests.support.parity import adamw


def cudnn_at_each_call(work):
    found, original = [], torch.nn.functional.scaled_dot_product_attention

    def recording(*args, **options):
        found.append(cuda.cudnn_sdp_enabled())
        return original(*args, **options)

    before = cuda.cudnn_sdp_enabled()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
        work()
    assert cuda.cudnn_sdp_enabled() == before
    return found


@pytest.mark.parametrize("attention", [VARLEN_ATTENTION, "sdpa"])
def test_training_and_its_replay(attention, monkeypatch):
    monkeypatch.setattr(probe, "_CANDIDATES", [way for way in probe._CANDIDATES if way[0] == attention])
    engine = plait.Engine(tiny("llama"), layout=Layout(recompute=1), optimizer=adamw, device="cpu")
    forward = cudnn_at_each_call(lambda: engine.evaluate(ragged()))
    assert set(forward) == {False}
    assert cudnn_at_each_call(lambda: engine.step(ragged())) == forward * 2


def test_generation_under_each_setting_of_the_caller():
    engine = plait.Engine(tiny("llama"), device="cpu")

    def generate():
        engine.generate(**prompts(), max_new_tokens=2, min_new_tokens=2)

    generate()  # the probe runs on the CPU, whatever the device
    assert set(cudnn_at_each_call(generate)) == {False}
    with sdpa_kernel(SDPBackend.MATH):
        assert set(cudnn_at_each_call(generate)) == {False}
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):
        assert set(cudnn_at_each_call(generate)) == {True}


def test_the_setting_outlasts_an_error():
    def interrupt(out, rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plait.Engine(tiny("llama"), device="cpu").score(ragged(), interrupt)
    assert cuda.cudnn_sdp_enabled()


def test_the_reward_classifier(gpt2_folder, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(gpt2_folder).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(gpt2_folder).save_pretrained(tmp_path)
    classifier = RewardClassifier(str(tmp_path), "LABEL_1", torch.device("cpu"), False)
    assert (
        cudnn_at_each_call(
            lambda: classifier([ClassifierInput("the cat", True), ClassifierInput("the cat sat on", True)])
        )
        == [False] * 3
    )
