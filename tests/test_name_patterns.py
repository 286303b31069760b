"""Regular expressions in place of globs, in LoRA's targets and in what is frozen."""

import pytest

import plait
from plait.config.lora import Lora
from plait.models.adapters import Adapters
from plait.names import select_parameters
from tests.support.models import tiny


@pytest.mark.parametrize("start", ["model.", r"^model\.language_model\.", ".*"])
def test_a_regex_names_the_layers_to_adapt_with_or_without_a_wrapper(start):
    lora = Lora(targets=(f"re:{start}" + r"layers.[1-9]\d*.(mlp|cross_attn|self_attn).(up|q)_proj",))
    layers = Adapters.of(lora, tiny("llama", num_hidden_layers=2)).layers
    assert list(layers) == ["model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj"]


def test_a_regex_must_match_the_whole_name_and_may_negate():
    names = ["model.embed.weight", "model.norm.weight", "lm_head.weight"]
    assert select_parameters(names, "re:(?!lm_head|model.norm).*") == names[:1]
    assert not select_parameters(names, "re:lm_head")
    with pytest.raises(plait.Refusal, match="is no regular expression"):
        select_parameters(names, "re:(a")
