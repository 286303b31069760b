"""Refuses a vLLM server that can't serve a run, before any weights load."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.config.recipe import ModelSection, Recipe, RewardedSection
from plait.config.values import is_code_reference
from plait.errors import Refusal, printable
from plait.training.inputs import make_model_ref
from plait.training.rl.vllm.client import Client, ServerError
from plait.training.rl.vllm.sampler import PLAIN, complete

_BACKEND = "sparse_disk"
_FILTERS = ("top_k", "top_p", "min_p", "min_tokens", "repetition_penalty")
_SIZE = re.compile(r"_(size|dim|layers?|heads?|experts|rank|tok)$|^n_embd$")
"""The settings of a config that give a model its shape."""


def check_server(client: Client, recipe: Recipe, config: Any, max_length: int, fields: Mapping[str, Any]) -> str:
    """Returns its `--logprobs-mode`. `config` is the model's, as the run edits it, and `fields` are its requests'."""
    try:
        cards = [card for card in client.get("/v1/models")["data"] if not card.get("parent")]
        served = _served_config(client)
        mode: str = served["model_config"]["logprobs_mode"]
        problems = [
            *_model_problems(cards, served["model_config"], recipe.model, config),
            *_flag_problems(served, max_length),
            *logprobs_problems(mode, recipe, fields),
        ]
        if problems:
            raise client.error(printable(problems[0]))
        if not client.get("/is_paused")["is_paused"]:  # as a run leaves it that was killed during a transfer
            complete(client, [0], 1, 0, 1, fields)  # it validates the options
    except ServerError as error:
        raise Refusal(str(error)) from None
    except (KeyError, TypeError, AttributeError, IndexError):
        raise Refusal(f"{client.url} doesn't answer as vLLM 0.36 does. Check rollout.server.") from None
    return mode


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(
            f"rollout.folder={folder} can't be written to: {error.strerror}. Name one that the server sees too."
        ) from None


def _served_config(client: Client) -> Any:
    try:
        return client.get("/server_info?config_format=json")["vllm_config"]
    except ServerError as error:
        if error.status != 404:
            raise
        raise client.error(
            "lacks the routes that take weights. Start it with VLLM_SERVER_DEV_MODE=1. That lets anyone who reaches "
            "its port control it, even without its key, so do it only on a private network."
        ) from None


def _served_settings(root: str, model: ModelSection) -> dict[str, Any]:
    """The server names its model's folder or repository, but doesn't show its config. That is empty if out of reach."""
    if root == model.name:
        return make_model_ref(model).stored_config().get_text_config().to_dict()
    with suppress(OSError, ValueError):
        settings = json.loads(Path(root, "config.json").read_bytes())
        return settings.get("text_config") or settings
    return {}


def _model_problems(cards: list[Any], served: Mapping[str, Any], model: ModelSection, config: Any) -> Iterator[str]:
    name, names = model.name, [card[key] for card in cards for key in ("root", "id")]
    if Path(name).name not in (Path(own).name for own in names):
        yield (
            f"serves {names[0]}, and not model.name={name}. Serve that. If this is a copy or an export of it, "
            f"start the server with --served-model-name {name}."
        )
    ours = config.get_text_config().to_dict()
    for key, value in _served_settings(names[0], model).items():
        is_size = _SIZE.search(key) and type(value) is int and type(ours.get(key)) is int
        if (is_size or key == "model_type") and value != ours[key]:
            yield (
                f"has another model: its {key} is {value}, and this run's is {ours[key]}. If the recipe changes the "
                "model, as new tokens do, train one step without the server, and serve that run's merged export."
            )
    if served["quantization"]:
        yield (
            f"has quantized weights ({served['quantization']}), which can't take plait's. Serve unquantized ones, "
            "such as a merged export."
        )


def _flag_problems(served: Mapping[str, Any], max_length: int) -> Iterator[str]:
    if (served["weight_transfer_config"] or {}).get("backend") != _BACKEND:
        yield f"""takes no weights from files. Start it with --weight-transfer-config '{{"backend": "{_BACKEND}"}}'."""
    if (most := served["model_config"]["max_model_len"]) < max_length:
        yield f"takes rows of {most} tokens at most. Set data.max_length={most}, or raise its --max-model-len."


def logprobs_problems(mode: str, recipe: Recipe, fields: Mapping[str, Any]) -> Iterator[str]:
    if not mode.endswith("_logprobs"):
        yield f"reports {mode}, and no log-probabilities. Start it without --logprobs-mode."
    may_correct = isinstance(recipe.objective_settings, RewardedSection) or is_code_reference(recipe.train.objective)
    if not (may_correct and recipe.rollout.vllm_importance_sampling_correction):
        return
    # The policy's log-probabilities have the temperature and nothing else. The server's have all options, or none.
    is_filtered = "logit_bias" in fields or any(fields[name] != PLAIN[name] for name in _FILTERS)
    or_else = "or set rollout.vllm_importance_sampling_correction=false."
    if is_filtered and fields["temperature"] != 1:
        yield (
            "can't report log-probabilities with generate.temperature but without the other options, such as top_p, "
            f"and the correction needs those. Drop the temperature or the others, {or_else}"
        )
    elif fields["temperature"] != 1 and mode == "raw_logprobs":
        yield (
            "leaves the temperature out of its log-probabilities. "
            f"Start it with --logprobs-mode processed_logprobs, {or_else}"
        )
    elif is_filtered and mode == "processed_logprobs":
        yield (
            "reports log-probabilities after options such as generate.top_p, which would bias the correction. "
            f"Start it without --logprobs-mode, {or_else}"
        )
