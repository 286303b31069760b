"""A language model as the backbone of transformers' sequence classifier, whose head is one linear layer."""

import copy
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from plait import compat, seeds
from plait.errors import Refusal
from plait.models.structure import get_hidden_size
from plait.names import unwrapped

log = logging.getLogger("plait")

SCORE = "score"
SCORE_WEIGHT = f"{SCORE}.weight"


def classifies_text_alone(model: Any) -> bool:
    """Return whether transformers has no classifier for this wrapper, so that its text model's has to serve."""
    return type(model.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def _classifier_class(model: Any) -> Any | None:
    config = model.config.get_text_config(decoder=True) if classifies_text_alone(model) else model.config
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)


def classifier_config(model: Any, labels: int) -> Any:
    config, kind = copy.deepcopy(model.config), _classifier_class(model)
    assert kind is not None
    config.num_labels, config.architectures = labels, [kind.__name__]
    return config


def text_classifier_config(config: Any) -> Any:
    """Take the text model's part out of a wrapper's `classifier_config`."""
    text = config.get_text_config(decoder=True)
    text.update({key: getattr(config, key) for key in ("architectures", "id2label", "label2id", "dtype")})
    return text


def is_classifier(architectures: Iterable[str]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def classifier_names(model: Any, labels: int) -> dict[str, str]:
    """Return the keys of the classifier's `state_dict()`, each under the name that its tensor has in `model`."""
    config, own = classifier_config(model, labels), {}
    if classifies_text_alone(model):
        config, own = text_classifier_config(config), {unwrapped(name): name for name in model.state_dict()}
    with torch.device("meta"):
        names = compat.construct(_classifier_class(model), config, torch.float32).state_dict()
    return {own.get(unwrapped(name), name): name for name in names}


def make_score_head(model: Any, labels: int, stored: torch.Tensor | None, seed: int) -> nn.Module:
    """Build the classifier's head, from its `stored` weight if that fits, and else from the seed."""
    if type(labels) is not int or labels < 1:
        raise Refusal(f"num_labels is {labels!r}; it takes a whole number from 1.")
    is_known = not isinstance(model, nn.Sequential) and _classifier_class(model) is not None
    if not is_known or set(classifier_names(model, labels)) - model.state_dict().keys() != {SCORE_WEIGHT}:
        raise Refusal(
            f"transformers has no classifier that is {type(model).__name__} with one linear head, so none could be "
            "exported. Take another model, or train a head of your own with Engine(heads=)."
        )
    with seeds.keyed(seed, SCORE), torch.no_grad():
        head = nn.Linear(get_hidden_size(model), labels, bias=False, dtype=torch.float32)
        if stored is not None and stored.shape == head.weight.shape:
            head.weight.data = stored
        else:
            head.weight.normal_(std=getattr(model.config, "initializer_range", 0.02))
            if stored is not None:
                log.info("%s is stored for %d labels, so one for %d is drawn.", SCORE_WEIGHT, len(stored), labels)
    return head


def set_pad_token(config: Any, tokenizer: Any) -> None:
    """Give config and tokenizer the same pad token, on the right, so that a sample scores alike alone and in a batch.

    transformers' classifiers score the last token that isn't the pad token, and take no batch without one.
    """
    text = config.get_text_config()
    if (pad := _choose(getattr(text, "pad_token_id", None), tokenizer)) is not None:
        text.pad_token_id = tokenizer.pad_token_id = pad
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _choose(configured: int | None, tokenizer: Any) -> int | None:
    """Keep the config's token, since an adapter is loaded with its base's config. Or pick one that ends no chat."""
    added = tokenizer.added_tokens_decoder  # making another token the padding would change how text is split
    if configured in added:
        return configured
    taken = (tokenizer.eos_token_id, tokenizer.unk_token_id)
    spare = [number for number, token in added.items() if token.special and number not in taken]
    spare.sort(key=lambda number: "pad" not in added[number].content.lower())
    end = _end_of_chats(tokenizer)
    free = (number for number in (tokenizer.pad_token_id, *spare) if number not in (None, end))
    chosen: int | None = next(free, tokenizer.eos_token_id)
    return chosen


def _end_of_chats(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    try:
        end: int | None = tokenizer.apply_chat_template(chat, return_dict=False)[-1]
    except Exception:  # it has no template, or one that needs more than this chat has
        end = tokenizer.eos_token_id
    return end
