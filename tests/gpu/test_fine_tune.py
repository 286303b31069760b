"""A run as a user makes it: on two GPUs under ZeRO-3, stopped, resumed on another layout, exported and sampled from."""

import json

import pytest
from transformers import AutoModelForCausalLM

import plait
from tests.support.models import save_with_tokenizer
from tests.support.runs import command, metrics_of, small_run, status_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


class StopHalfway(plait.Callback):
    def on_step(self, run, metrics):
        if 2 * run.step == run.total_steps:
            run.stop()


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "how", [{"model.lora": True, "optimizer.lr": 2e-3}, {"optimizer.lr": 1e-3}], ids=["lora", "all"]
)
def test_bf16_on_gpus_follows_fp32_on_the_cpu(how, pytestconfig, tmp_path):
    model = pytestconfig.option.model or save_with_tokenizer(tmp_path / "model", "llama", head_dim=8)
    settings = small_run(model, tmp_path) | {"train.steps": 8, "train.batch_size": 16} | how
    settings["data.train"] = pytestconfig.option.data or settings["data.train"]
    on_gpus = settings | {"train.device": "cuda", "train.precision": "bf16"}

    run = plait.train(on_gpus | {"layout.data": 2, "layout.zero": 3}, callbacks=[StopHalfway()])
    assert (status_of(run)["status"], status_of(run)["saved_step"]) == ("stopped", 4)
    plait.train(on_gpus | {"layout.data": 1, "layout.tensor": 2})
    on_cpu = plait.train(settings | {"output.dir": tmp_path / "cpu"})
    found, expected = ([line["loss"] for line in metrics_of(each)] for each in (run, on_cpu))
    assert found == pytest.approx(expected, rel=0.02)
    assert found[0] - found[-1] == pytest.approx(expected[0] - expected[-1], rel=0.25)

    assert command("export", run, tmp_path / "export", *["--merge"] * ("model.lora" in how)).exit_code == 0
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)[1]["missing_keys"]
    sampling = ["generate.do_sample=true", "generate.min_new_tokens=6", "generate.max_new_tokens=6"]
    done = command("generate", f"model.name={tmp_path}/export", "layout.tensor=2", *sampling, "--prompt=the", "--json")
    assert done.exit_code == 0, done.stderr
    assert len(json.loads(done.stdout)["tokens"]) == 6
