"""A run that needs a missing extra is refused before its model or its data is looked at."""

import pytest

import plait
from plait.config import extras


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"optimizer.name": "adamw8bit"}, "quantize"),
        ({"model.lora": True, "model.quantize": "nf4"}, "quantize"),
        ({"train.objective": "grpo", "grpo.reward": "math_answer"}, "math"),
        ({"output.loggers": "wandb"}, "wandb"),
    ],
)
def test_a_missing_extra_is_refused_before_anything_is_read(settings, extra, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(plait.Refusal, match=rf"isn't installed. Run `pip install 'plait\[{extra}\]'`"):
        plait.train({"model.name": "m", **settings})
