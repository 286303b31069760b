"""A reward model scores chats alike in its run, in stock transformers and as a later run's reward."""

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import plait
from plait.data.dataset import Prompt
from plait.training.rl.rewards.classifier import RewardClassifier
from tests.support.models import save_with_tokenizer
from tests.support.objectives import run_of, write_rows
from tests.support.runs import metrics_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

ASKED = [[{"role": "user", "content": "the cat" + " sat" * row}] for row in range(3)]
REPLIES = {"chosen": "on the mat.", "rejected": "yes or no no no no"}
ROWS = [
    {"prompt": prompt} | {side: [{"role": "assistant", "content": text}] for side, text in REPLIES.items()}
    for prompt in ASKED
]
ENDS_IN_EOS = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"


def base_model(folder, kind):
    """None has a pad token of its own. Each would put a BOS before a text, which its template doesn't write."""
    save_with_tokenizer(folder, pad_token_id=2 if kind == "the config pads with the EOS" else None)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = None if kind == "plait's template" else ENDS_IN_EOS
    tokenizer.save_pretrained(folder)
    if kind == "no spare token":
        for file in folder.glob("tokenizer*.json"):
            file.write_text(file.read_text().replace('"special": true', '"special": false'))
    return folder


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("kind", "pad"),
    [("own template", 0), ("plait's template", 0), ("no spare token", 2), ("the config pads with the EOS", 2)],
)
def test_chats_that_end_in_the_eos(kind, pad, lora, tmp_path):
    settings = run_of("reward", base_model(tmp_path / "base", kind), tmp_path) | {"model.lora": lora}
    settings |= dict.fromkeys(("data.train", "data.eval"), write_rows(tmp_path / "chats.jsonl", ROWS))
    margin = metrics_of(run := plait.train(settings))[-1]["eval_margin"]

    tokenizer = AutoTokenizer.from_pretrained(export := run / "model")
    model = (
        AutoPeftModelForSequenceClassification.from_pretrained(
            export, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        if lora
        else AutoModelForSequenceClassification.from_pretrained(export)
    )
    chats = [row["prompt"] + row[side] for row in ROWS for side in REPLIES]

    def scores(model, chats):
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0].tolist()

    together = scores(model, chats)
    assert (sum(together[::2]) - sum(together[1::2])) / len(ROWS) == pytest.approx(margin, abs=1e-5)
    assert tokenizer.pad_token_id == pad
    if lora and kind != "no spare token":  # one row needs no more than the base's config
        model = AutoPeftModelForSequenceClassification.from_pretrained(export, num_labels=1)
    assert [scores(model, [chat])[0] for chat in chats] == pytest.approx(together, abs=1e-5)

    reward = RewardClassifier(str(export), None, torch.device("cpu"), False)
    texts = [reward.text_of(Prompt("", "", {}, prompt), text) for prompt in ASKED for text in REPLIES.values()]
    assert reward(texts) == pytest.approx(together, abs=1e-5)
