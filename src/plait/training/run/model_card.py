"""Writes an export's README.md, which says what the model is and gives the recipe that made it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from safetensors import safe_open

from plait.errors import HIDDEN, explain_write_errors
from plait.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX
from plait.models.classifier import SCORE_WEIGHT
from plait.models.quantization.saved import SavedQuantization
from plait.models.wrappers import auto_class
from plait.training.monitor.metrics import curve_values, read_metrics
from plait.training.monitor.redaction import redact_recipe
from plait.training.run.quantized_code import quantized_code

_MARKER = "<!-- plait writes this card again with each export. Remove this line to keep your edits. -->"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WITHOUT_BASE = (
    "The base model is a folder on the machine that has trained this. Elsewhere, load that model first, resize its "
    "embeddings if this tokenizer has more tokens, and then load the adapter with "
    "`PeftModel.from_pretrained(model, folder)`."
)
_RESULTS = ("loss", "accuracy", "reward")


def write_card(
    folder: Path, recipe: Mapping[str, Any], step: int, steps: int, metrics: Path, has_images: bool = False
) -> None:
    """Writes the card of the export in `folder`. `recipe` is plain data, since it may come from an old checkpoint."""
    file = folder / "README.md"
    with explain_write_errors("The model card", folder):
        if not file.exists() or _MARKER.encode() in file.read_bytes():
            line = next((line for line in read_metrics(metrics) if line["step"] == step), {})
            text = _card_text(folder, recipe, f"{step:,} of {steps:,} steps", curve_values(line), has_images)
            file.write_text(text, encoding="utf-8")


def _card_text(
    folder: Path, recipe: Mapping[str, Any], length: str, numbers: Mapping[str, float], has_images: bool
) -> str:
    """A user's text appears only as YAML, in the front matter or in a fence, so that it can't become markup."""
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    config = (folder / (ADAPTER_CONFIG if is_adapter else "config.json")).read_text(encoding="utf-8")
    is_classifier = re.search(r'ForSequenceClassification"|"SEQ_CLS"', config) is not None
    task = "image-text-to-text" if has_images else "text-generation"
    front: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_classifier else task,
        "tags": ["plait", "lora"] if is_adapter else ["plait"],
    }
    name, is_pretrained = recipe["model"]["name"], recipe["model"]["pretrained"]
    if is_pretrained and _HUB_NAME.fullmatch(name) and not Path(name).exists():  # the hub refuses a folder's name
        front["base_model"] = name
    left_out = ("output",) if recipe.get("rollout", {}).get("server") else ("output", "rollout")
    shown = {section: values for section, values in redact_recipe(recipe).items() if values and section not in left_out}
    results = {name: float(f"{value:.5g}") for name, value in numbers.items() if name.removeprefix("eval_") in _RESULTS}
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        _MARKER,
        f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with plait",
        f"These are the weights after {length} of the recipe below.",
        *_on_the_base(SavedQuantization.read(folder)),
        f"```python\n{_loading_code(folder, is_adapter, is_classifier, has_images, recipe)}\n```",
        *([_WITHOUT_BASE] if is_adapter and "base_model" not in front else []),
        *(["## Metrics of that step", _fenced(results)] if results else []),
        "## Recipe",
        f"Paths are cut down to their last part, and what may be a secret is `{HIDDEN}`. "
        "With yours in their place, `plait train recipe.yaml` runs it again.",
        _fenced(shown),
    ]
    return "\n\n".join(parts) + "\n"


def _on_the_base(base: SavedQuantization | None) -> list[str]:
    if base is None:
        return []
    return [f"The adapter was trained on a base in bitsandbytes' {base.type}, and this code loads that base."]


def _loading_code(
    folder: Path, is_adapter: bool, is_classifier: bool, has_images: bool, recipe: Mapping[str, Any]
) -> str:
    """Returns code that loads the export. It names the labels, padding and stops, as peft would use the base's."""
    has_own_code = recipe["model"]["trust_remote_code"]
    loader = f"Auto{'Peft' if is_adapter else ''}ModelFor{'SequenceClassification' if is_classifier else 'CausalLM'}"
    if not (is_adapter or is_classifier):
        is_stock_vision = has_images and not has_own_code
        loader = "AutoModelForImageTextToText" if is_stock_vision else _auto_class_name(folder, has_own_code)
    reader, reader_class = ("processor", "AutoProcessor") if has_images else ("tokenizer", "AutoTokenizer")
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    sets_stops = is_adapter and (folder / "generation_config.json").exists()
    arguments = model_arguments = "folder, trust_remote_code=True" if has_own_code else "folder"
    if is_adapter and is_classifier:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as weights:
            labels = len(weights.get_tensor(KEY_PREFIX + SCORE_WEIGHT))
        model_arguments += f", num_labels={labels}"
        if has_tokenizer:
            model_arguments += f", pad_token_id={'processor.' if has_images else ''}tokenizer.pad_token_id"
    imports = {loader: not is_adapter, reader_class: has_tokenizer, "GenerationConfig": sets_stops}
    is_dora = is_adapter and json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("use_dora", False)
    quantized = quantized_code(SavedQuantization.read(folder), recipe["train"].get("precision"), is_dora)
    names = sorted(filter(None, [quantized.config_class, *(name for name, is_needed in imports.items() if is_needed)]))
    lines = {
        **dict.fromkeys(quantized.imports, True),
        f"from peft import {loader}": is_adapter,
        f"from transformers import {', '.join(names)}": bool(names),
        '\nfolder = "path/to/this/folder"': True,
        f"{reader} = {reader_class}.from_pretrained({arguments})": has_tokenizer,
        quantized.before: True,
        f"model = {loader}.from_pretrained({model_arguments}{quantized.arguments})": True,
        "model.generation_config = GenerationConfig.from_pretrained(folder)": sets_stops,
        quantized.after: True,
    }
    return "\n".join(line for line, is_needed in lines.items() if line and is_needed)


def _auto_class_name(folder: Path, has_own_code: bool) -> str:
    """Reads the config as plain data, since opening it might run the model's own code."""
    settings = {"model_type": None, "architectures": None} | json.loads((folder / "config.json").read_bytes())
    name: str = auto_class(SimpleNamespace(**settings), has_own_code).__name__
    return name


def _fenced(settings: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
