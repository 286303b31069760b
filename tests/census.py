"""Every causal language model type of transformers, shrunk, through plait and against its stock self.

The weights, rows and lengths aren't those of the engine's own probe, and the model goes through a folder and
back, so loading and export count too. Each type is right, refused, crashed or WRONG; or stock can't train it.
Some types round badly in fp32. One that misses there is judged in fp64, where rounding explains nothing.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter

import torch
import transformers
import yaml
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import plait
from plait.errors import first_line
from plait.kernels.fp64 import exactly
from plait.models.tree import vocabulary_size
from plait.models.twin import make_twin, quiet
from tests.support.batches import ragged
from tests.support.parity import DTYPES, TOLERANCES, Measured, Revealing, differences, on_ranks, remarks

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Settings that some default configs leave open, and without which the stock model doesn't run.
OPEN_SETTINGS = {
    "head_dim": 64,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "default_language": "en_XX",
}


def shrunken(model_type):
    config = AutoConfig.for_model(model_type)
    unset = {key: value for key, value in OPEN_SETTINGS.items() if vars(config).get(key, 0) is None}
    config.update(unset | ({"is_decoder": True} if hasattr(config, "is_decoder") else {}))
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER)
    if (model := make_twin(outline, seed=1)) is None:
        raise ValueError("its default config can't be shrunk and run")
    return without_noise(model)


def without_noise(model):
    for module in model.modules():
        for key, value in vars(module.config).items() if hasattr(module, "config") else ():
            if any(word in key for word in ("drop", "jitter")) and isinstance(value, float):
                setattr(module.config, key, 0.0)
    return model


def measure_row_by_row(model, batch):
    """Each row alone, since some stock models let padding or neighbours change a row."""
    total = 0
    for ids, mask, labels in zip(*batch.values(), strict=True):
        length = mask.sum()
        with exactly(model.dtype):
            logits = model(input_ids=ids[None, :length], use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels[1:length], reduction="sum")
    loss = total / (batch["labels"] != -100).sum()
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    norm = torch.cat([gradient.flatten() for gradient in gradients]).double().norm().item()
    return Measured(loss.item(), norm, dict(zip(named, gradients, strict=True)))


def through_plait(folder, layout, batch, precision):
    with quiet(), remarks() as said:
        engine = plait.Engine(f"{folder}/stock", layout=layout, optimizer=Revealing, precision=precision, device="cpu")
        engine.export(f"{folder}/export")
        result = engine.step(batch)
    built = engine._built
    way = f"{built.feed.packing.arrangement.name.lower()}, {'chunked' if built.root.body else 'whole'} head"
    if whole := re.search(r"known to be right: (.*)\. That costs|No split can be probed", " ".join(said)):
        way += f", partly whole; {whole[1] or 'all of it'}"
    return Measured(result.loss, result.grad_norm, engine.full_state_dict()), way


def judge(model_type, layout, folder, precision="fp32"):
    tolerance, options = TOLERANCES[precision], EAGER | {"dtype": DTYPES[precision]}
    try:
        model = shrunken(model_type)
        model.save_pretrained(f"{folder}/stock")
        stock = AutoModelForCausalLM.from_pretrained(f"{folder}/stock", **options).to(options["dtype"]).train()
        # from_pretrained unfreezes what the model's author froze, such as sinusoidal tables; plait doesn't.
        for name, parameter in stock.named_parameters():
            parameter.requires_grad_(model.get_parameter(name).requires_grad)
        batch = ragged((27, 4, 14, 9, 9, 21, 3), vocabulary=min(96, vocabulary_size(stock)))
        expected = measure_row_by_row(stock, batch)
        if not max(differences(measure_row_by_row(stock, batch), expected).values()) <= tolerance:
            raise ValueError("stock differs from itself")
    except Exception as error:
        return "no reference", first_line(error)
    try:
        measured, way = on_ranks(layout.ranks, through_plait, folder, layout, batch, precision)
        exported = AutoModelForCausalLM.from_pretrained(f"{folder}/export", **options).to(options["dtype"]).state_dict()
    except plait.Refusal as error:
        return "refused", first_line(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {first_line(error)}"
    if wrong := {name: error for name, error in differences(measured, expected).items() if not error <= tolerance}:
        name = max(wrong, key=wrong.get)
        if precision == "fp64":
            return "WRONG", f"{name} is off by {wrong[name]:.1e} in fp64 ({way})"
        verdict, detail = judge(model_type, layout, folder, "fp64")
        if verdict == "right":
            return "right", f"{way}; in fp32 rounding reaches {wrong[name]:.0e}"
        return "WRONG", f"off by {wrong[name]:.1e} in fp32; {detail}"
    if changed := [name for name, value in stock.state_dict().items() if not torch.equal(value, exported[name])]:
        return "WRONG", f"the export changes {changed[0]}"
    return "right", way


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--layout", type=yaml.safe_load, default={}, help="fields of a Layout, such as '{tensor: 2}'")
    arguments = parser.parse_args()
    layout = plait.Layout(**{"zero": 3, "recompute": 0, "micro_batch_tokens": 64} | arguments.layout)
    transformers.logging.disable_progress_bar()
    verdicts, ways = Counter(), Counter()
    for model_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder, quiet():
            verdict, detail = judge(model_type, layout, folder)
        verdicts[verdict] += 1
        ways[detail.partition(";")[0]] += verdict == "right"
        print(f"{model_type:28} {verdict:13} {detail[:150]}", flush=True)
    print(dict(verdicts), dict(+ways), sep="\n")
    sys.exit(bool(verdicts["WRONG"]))


if __name__ == "__main__":
    main()
