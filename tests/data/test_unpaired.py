"""Rows that are desirable or not, as KTO reads them."""

import json
import shlex

import pytest
from transformers import AutoTokenizer

import plait
from tests.support.data import dataset_rows, read_rows, targets_of
from tests.support.objectives import PREFERENCES, write_rows
from tests.support.runs import command

ROW = {"prompt": "the cat", "completion": " sat"}
ASKED, REPLY = {"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}


@pytest.fixture
def read(tmp_path, gpt2_folder):
    def read(content, *words, name="rows.jsonl"):
        return read_rows(gpt2_folder, tmp_path / name, content, "train.objective=kto", *words)

    return read


def labels_of(dataset):
    return [dataset.label(item) for item in range(len(dataset))]


def test_labels_give_one_result_however_they_are_saved(read):
    spellings = [
        (True, False),
        ("True", "False"),
        (1, 0),
        (1.0, 0.0),
        ("1.0", "0.0"),
        (" TRUE", "false "),
        ("yes", "No"),
    ]
    labels = [label for both in spellings for label in both]
    plain = read([ROW | {"label": label} for label in (True, False) * len(spellings)])
    table = "Prompt;Completion;Label\r\n" + "".join(f"the cat; sat;{label}\r\n" for label in labels)
    assert labels_of(plain) == [True, False] * len(spellings)
    assert read([ROW | {"label": label} for label in labels]).fingerprint() == plain.fingerprint()
    assert read(table, name="rows.csv").fingerprint() == plain.fingerprint()
    assert read([ROW | {"label": True}] * len(labels)).fingerprint() != plain.fingerprint()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        *(({"label": own}, f"`label` is {own!r}. It must be true or false") for own in (-1, 2, 0.5, "good")),
        ({"label": ""}, "`label` is empty"),
        ({"label": None}, r"'label' \(null\). Fill in"),
        ({}, "a `label` that is true or false.*train.objective=sft"),
    ],
)
def test_another_label_is_refused_with_its_row(more, message, read):
    with pytest.raises(plait.Refusal, match=f"rows.jsonl, line 2: .*{message}"):
        read([ROW | {"label": True}, ROW | more])


@pytest.mark.parametrize("row", [ROW, {"q": "the cat", "a": " sat"}])
def test_the_advised_columns_work(row, read):
    rows = [{"id": 1} | row | {"thumbs_up": False}]
    with pytest.raises(plait.Refusal, match=r"data\.columns\.label=thumbs_up") as refused:
        read(rows)
    advised = read(rows, *shlex.split(str(refused.value).partition("as with ")[2]))
    assert advised.fingerprint() == read([ROW | {"label": False}]).fingerprint()


def test_chats_in_any_form_have_their_last_reply_judged(read, gpt2_folder):
    earlier = [ASKED, {"role": "assistant", "content": "no"}]
    forms = [
        {"prompt": [*earlier, ASKED], "completion": [REPLY], "label": False},
        {"messages": [*earlier, ASKED, REPLY], "kto_tag": False},
        {"instruction": "the cat", "history": [["the cat", "no"]], "output": "sat", "label": False},
    ]
    first, *others = dataset_rows(read(forms))
    (target,) = targets_of(AutoTokenizer.from_pretrained(gpt2_folder), first[1])
    assert others == [first, first]
    assert "sat" in target


def test_a_pair_is_two_rows_that_are_held_out_together(read):
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PREFERENCES
        for side in ("chosen", "rejected")
    ]
    pairs = read(PREFERENCES)
    assert (dataset_rows(pairs), labels_of(pairs)) == (dataset_rows(read(rows)), [True, False] * 6)
    held_out = pairs.split(0.5)[1].parts[0].kept
    assert len(held_out) == 2 * len(set(held_out // 2)) == 6


@pytest.mark.parametrize("role", ["prompt", "instruction"])
def test_a_pair_with_a_named_prompt_has_the_tokens_of_dpo(role, read):
    rows, named = [{"q": "the cat", "chosen": " sat", "rejected": " no"}], f"data.columns.{role}=q"
    assert dataset_rows(read(rows, named)) == dataset_rows(read(rows, named, "train.objective=dpo"))


def test_a_row_that_a_cut_leaves_no_completion_is_dropped(read, caplog):
    rows = [ROW | {"label": True}, ROW | {"prompt": "the cat " * 9, "label": False}]
    assert labels_of(read(rows, "data.max_length=12")) == [True]
    assert "1 row dropped, since a cut would leave none of the completion" in caplog.text


def test_the_preview_shows_the_labels(gpt2_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [ROW | {"label": "True"}, ROW | {"label": 0}])
    words = "preview", f"model.name={gpt2_folder}", f"data.train={rows}", "train.objective=kto"
    shown = command(*words).stdout
    assert "Row 1, desirable" in shown and "Row 2, undesirable" in shown
    assert [json.loads(line)["label"] for line in command(*words, "--json").stdout.splitlines()] == [True, False]
