"""Uses a Hugging Face sequence classifier as a reward. Every rank holds all of it."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from plait.compat.experts import set_implementation
from plait.config import extras
from plait.config.reward_options import BUILT_IN_REWARDS
from plait.data.chats.messages import make_message
from plait.data.chats.template import ChatTemplate, chats_get_special_tokens, follows_processor
from plait.data.dataset import Prompt
from plait.data.records import Chat, PromptCompletion
from plait.errors import Refusal, first_line
from plait.kernels.attention import disable_cudnn_sdpa
from plait.kernels.experts import GROUPED_EXPERTS
from plait.kernels.quantized import round_trip
from plait.models.adapter_keys import renamed_for
from plait.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX, read_config, read_tensors
from plait.models.classifier import SCORE, SCORE_WEIGHT
from plait.models.config import open_config, open_tokenizer
from plait.models.experts import find_experts
from plait.models.hub import has_file
from plait.models.positions import declared_positions
from plait.models.quantization.saved import SavedQuantization
from plait.models.tiny import silence_transformers
from plait.training.rl.pictures import as_text
from plait.training.rl.rewards.classifier_images import ClassifierImages, make_record, takes_images, without_images
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")


class ClassifierInput(NamedTuple):
    text: str
    adds_special_tokens: bool
    """Whether the tokenizer should add its special tokens, such as a BOS. A template has written them already."""


class InputWithImages(NamedTuple):
    place: str
    record: Chat | PromptCompletion


class RewardClassifier:
    """Scores by the classifier's single output, or else by the probability of `label`. Batching changes no score."""

    def __init__(
        self,
        name: str,
        label: str | None,
        device: torch.device,
        trust_remote_code: bool,
        date: str | None = None,
        image_text: str | None = None,
    ) -> None:
        """In a run with images, `image_text` is what stands for one in a prompt's text."""
        is_adapter = has_file(name, ADAPTER_CONFIG, None)
        model, tokenizer = _open(name, is_adapter, trust_remote_code, _dtype_on(device))
        for experts in find_experts(model).values():  # transformers' own grouped products fail on some widths
            set_implementation(experts, GROUPED_EXPERTS)
        tokenizer.truncation_side = "left"  # the completion is at the end
        self._model, self._tokenizer = model.eval().to(device), tokenizer
        self._template = ChatTemplate(tokenizer, date)
        self._pad = _pad_token_id(model, tokenizer, is_adapter)
        self._max_length = declared_positions(model.config) or 2**20
        if not hasattr(model, SCORE):  # an encoder, such as RoBERTa, may keep some positions for itself
            self._max_length = min(self._max_length, tokenizer.model_max_length)
        self._label = _label_index(label, model.config.id2label, name)
        self._image_text, self._images = image_text or "", None
        if image_text and takes_images(model):
            self._images = ClassifierImages(name, model, tokenizer, trust_remote_code, date)
        elif image_text:
            log.warning("The reward %s can't see images, so it scores the text without them.", name)

    def text_of(self, prompt: Prompt, completion: str) -> ClassifierInput | InputWithImages:
        """Formats a prompt and its completion. A chat gets the classifier's template, not the policy's."""
        if prompt.images and self._images:
            return InputWithImages(prompt.place, make_record(prompt, completion, self._image_text))
        if prompt.images:
            prompt = without_images(prompt, self._image_text)
        if prompt.messages is None:
            return self._with_one_bos(prompt.text + completion)
        keeps_parts = follows_processor(self._tokenizer) and bool(self._tokenizer.chat_template)
        chat = [*(as_text(message, keeps_parts) for message in prompt.messages), make_message("assistant", completion)]
        if not self._tokenizer.chat_template:
            return ClassifierInput("\n\n".join(str(message.get("content") or "") for message in chat), True)
        text = self._template.render(chat, {})
        return self._with_one_bos(text) if chats_get_special_tokens(self._tokenizer) else ClassifierInput(text, False)

    def _with_one_bos(self, text: str) -> ClassifierInput:
        bos = self._tokenizer.bos_token
        return ClassifierInput(text, not (bos and text.startswith(bos)))

    @torch.no_grad()
    @disable_cudnn_sdpa()
    def __call__(self, inputs: Sequence[ClassifierInput | InputWithImages]) -> list[float]:
        texts = [own for own in inputs if isinstance(own, ClassifierInput)]
        of_texts = iter(self._score_texts(texts) if texts else ())
        return [next(of_texts) if isinstance(own, ClassifierInput) else self._score_images(own) for own in inputs]

    def _score_texts(self, texts: list[ClassifierInput]) -> list[float]:
        rows = [
            self._tokenizer.encode(
                text, add_special_tokens=adds_special_tokens, truncation=True, max_length=self._max_length
            )
            for text, adds_special_tokens in texts
        ]
        return self._scores(rows, {})

    def _score_images(self, given: InputWithImages) -> float:
        assert self._images
        ids, images = self._images(*given)
        if len(ids) > self._max_length:  # a cut would take the images first
            raise Refusal(
                f"{given.place}: with its images and its completion, the row has {len(ids)} tokens for the reward, "
                f"which reads {self._max_length}. Lower generate.max_new_tokens or data.max_length."
            )
        return self._scores([ids], images)[0]

    def _scores(self, rows: list[list[int]], images: dict[str, torch.Tensor]) -> list[float]:
        ends = {token for row in rows for token in row[-1:]}
        pad = next(token for token in count() if token not in ends) if self._pad is None else self._pad
        self._model.config.get_text_config().pad_token_id = pad
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, pad)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        device = self._model.device
        logits = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device), **images).logits.double()
        scores: list[float] = (logits[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, self._label]).tolist()
        return scores


def check_classifier(name: str, label: str | None, trust_remote_code: bool, has_images: bool) -> None:
    """Refuses what `RewardClassifier` would. It opens the weights on the host, as stored, and keeps nothing."""
    model, tokenizer = _open(name, has_file(name, ADAPTER_CONFIG, None), trust_remote_code, "auto")
    _label_index(label, model.config.id2label, name)
    if has_images and takes_images(model):
        ClassifierImages(name, model, tokenizer, trust_remote_code, None)


def _open(name: str, is_adapter: bool, trust_remote_code: bool, dtype: Any) -> tuple[Any, Any]:
    try:
        with silence_transformers():
            model = _load(name, is_adapter, {"trust_remote_code": trust_remote_code, "dtype": dtype})
    except Exception as error:
        raise Refusal(
            f"The reward {name} can't be opened as a classifier: {first_line(error)}\nIt takes a classifier's hub "
            "name or folder, such as a reward run's model/, a function as FILE.py:FUNCTION, or one of "
            f"{', '.join(BUILT_IN_REWARDS)}."
        ) from error
    if (tokenizer := open_tokenizer(name, None, trust_remote_code)) is None:
        raise Refusal(f"The reward {name} has no tokenizer files. Save its tokenizer into its folder.")
    return model, tokenizer


def _dtype_on(device: torch.device) -> Any:
    return "auto" if device.type == "cuda" else torch.float32


def _load(name: str, is_adapter: bool, options: dict[str, Any]) -> Any:
    if (run := RunFolder(Path(name))).recipe.is_file():
        raise ValueError(f"it is a run. Give its model, {run.model}.")
    if is_adapter:
        return _on_quantized_base(_load_adapter(name, options), name)
    model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"it has no {min(missing)}, so its scores would be random.")
    return model


def _load_adapter(name: str, options: dict[str, Any]) -> Any:
    from peft import AutoPeftModelForSequenceClassification

    config, tensors = read_config(name), read_tensors(name)
    heads = [tensor for key, tensor in tensors.items() if key.endswith(SCORE_WEIGHT)]
    if config.task_type != "SEQ_CLS" or not heads:
        raise ValueError("it is an adapter without a head.")
    load = partial(AutoPeftModelForSequenceClassification.from_pretrained, num_labels=len(heads[0]), **options)
    trust = options["trust_remote_code"]
    with torch.device("meta"):
        base_config = open_config(config.base_model_name_or_path, config.revision, trust, {})
        base = AutoModelForSequenceClassification.from_config(base_config, trust_remote_code=trust)
    config, renamed = renamed_for(base, config, tensors)
    if renamed is tensors:
        return load(name)
    with TemporaryDirectory(prefix="plait-") as folder:  # peft would skip the keys of the other form
        config.save_pretrained(folder)
        save_file({KEY_PREFIX + key: value for key, value in renamed.items()}, Path(folder, ADAPTER_WEIGHTS))
        if (tokenizer := open_tokenizer(name, None, trust)) is not None:
            tokenizer.save_pretrained(folder)  # peft makes the embeddings as long as it
        return load(folder)


@torch.no_grad()
def _on_quantized_base(model: Any, adapter: str) -> Any:
    """Gives the base the values that a QLoRA adapter was trained on."""
    if (base := SavedQuantization.of_adapter(adapter)) and not base.is_in_files:
        extras.require("bitsandbytes", "Its quantized base")
        weights = {name.replace(".base_layer", ""): own for name, own in model.get_base_model().named_parameters()}
        for name, transposed in base.weights.items():
            weights[name].copy_(round_trip(weights[name], base.quant_type, transposed))
    return model


def _pad_token_id(model: Any, tokenizer: Any, is_adapter: bool) -> int | None:
    """Returns the padding token, which decides where a row is scored. For an adapter, its tokenizer tells."""
    of_tokenizer = tokenizer.pad_token_id if is_adapter else None
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) if of_tokenizer is None else of_tokenizer
    return pad if pad is not None and pad >= 0 else None


def _label_index(label: str | None, labels: dict[int, str], name: str) -> int:
    """Returns the index of `label`. The default is the only label, or the one that is called positive."""
    indices = {text.lower(): index for index, text in labels.items()}
    if (index := indices.get((label or "positive").lower())) is not None:
        return index
    if label is None and len(labels) == 1:
        return 0
    raise Refusal(
        f"The reward {name} has the labels {', '.join(labels.values())}. Say which one is wanted, as in "
        f"reward: [{{name: {name}, label: LABEL}}]."
    )
