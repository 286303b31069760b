"""A stock sequence classifier as a reward. Every rank holds it whole."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from plait.data.chats.messages import turn
from plait.data.chats.template import Template
from plait.data.prompts import Prompt
from plait.errors import Refusal, first_line
from plait.kernels.sdpa import without_cudnn
from plait.models.adapters import ADAPTER_CONFIG, read_config
from plait.models.classifier import SCORE_WEIGHT, agree_on_padding, is_classifier
from plait.models.config import has_file, open_tokenizer
from plait.models.positions import declared_positions
from plait.models.twin import quiet
from plait.training.run_folder import RunFolder


class RewardClassifier:
    """One with a single output gives that; any other, the probability of `label`."""

    def __init__(self, name: str, label: str | None, device: torch.device, trust_remote_code: bool) -> None:
        try:
            with quiet():
                model = _load(name, {"trust_remote_code": trust_remote_code, "dtype": _dtype_on(device)})
        except Exception as error:
            raise Refusal(
                f"The reward {name} can't be opened as a classifier: {first_line(error)}\nIt takes a classifier's hub "
                "name or folder, such as a reward run's model/, or a function as FILE.py:FUNCTION."
            ) from error
        if (tokenizer := open_tokenizer(name, None, trust_remote_code)) is None:
            raise Refusal(f"The reward {name} has no tokenizer files. Save its tokenizer into its folder.")
        agree_on_padding(model.config, tokenizer)
        tokenizer.padding_side, tokenizer.truncation_side = "right", "left"  # the completion is at the end
        self._model, self._tokenizer = model.eval().to(device), tokenizer
        self._longest = min(tokenizer.model_max_length, declared_positions(model.config) or 2**20)
        self._label = _place_of(label, model.config.id2label, name)

    def text_of(self, prompt: Prompt, completion: str) -> str:
        """A chat is put as the classifier knows it, not as the policy does."""
        if prompt.messages is None:
            return prompt.text + completion
        chat = [*prompt.messages, turn("assistant", completion)]
        if not self._tokenizer.chat_template:
            return "\n\n".join(str(message.get("content") or "") for message in chat)
        text, bos = Template(self._tokenizer).render(chat, {}), self._tokenizer.bos_token
        adds_bos = self._tokenizer("")["input_ids"][:1] == [self._tokenizer.bos_token_id]
        return text.removeprefix(bos) if adds_bos else text

    @torch.no_grad()
    @without_cudnn()
    def __call__(self, texts: list[str]) -> list[float]:
        inputs = self._tokenizer(texts, padding=True, truncation=True, max_length=self._longest, return_tensors="pt")
        logits = self._model(**inputs.to(self._model.device)).logits.double()
        scores: list[float] = (logits[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, self._label]).tolist()
        return scores


def _dtype_on(device: torch.device) -> Any:
    return "auto" if device.type == "cuda" else torch.float32


def _load(name: str, options: dict[str, Any]) -> Any:
    if (run := RunFolder(Path(name))).recipe.is_file():
        raise ValueError(f"it is a run. Give its model, {run.model}.")
    if has_file(name, ADAPTER_CONFIG, None):
        from peft import AutoPeftModelForSequenceClassification, load_peft_weights

        heads = [tensor for key, tensor in load_peft_weights(name, "cpu").items() if key.endswith(SCORE_WEIGHT)]
        if read_config(name).task_type != "SEQ_CLS" or not heads:
            raise ValueError("it is an adapter without a head.")
        return AutoPeftModelForSequenceClassification.from_pretrained(name, num_labels=len(heads[0]), **options)
    model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    if report["missing_keys"] and not is_classifier(model.config.architectures or ()):
        raise ValueError(f"it has no {min(report['missing_keys'])}, so its scores would be random.")
    return model


def _place_of(label: str | None, labels: dict[int, str], name: str) -> int:
    """By default the one that is called positive, or the second of two."""
    places = {own.lower(): place for place, own in labels.items()}
    if (place := places.get((label or "positive").lower())) is not None:
        return place
    if label is None and len(labels) <= 2:
        return len(labels) - 1
    raise Refusal(
        f"The reward {name} has the labels {', '.join(labels.values())}. Say which one is wanted, as in "
        f"reward: [{{name: {name}, label: {labels[len(labels) - 1]}}}]."
    )
