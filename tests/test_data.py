"""From a JSONL file to rows of tokens, and on to batches."""

import json
from itertools import islice

import pytest
from transformers import AutoTokenizer

import plait
from plait.data.dataset import Dataset


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(content, max_length=64, overlong="cut", tokenizer=tokenizer):
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        (tmp_path / "rows.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return Dataset.read("data.train", tmp_path / "rows.jsonl", tokenizer, 301, max_length, overlong)

    return read


def listed(dataset):
    return [row.tolist() for row in dataset.rows]


@pytest.mark.parametrize("keys", [("prompt", "completion"), ("question", "answer"), ("Inputs", "Targets")])
@pytest.mark.parametrize(
    ("prompt", "completion", "targets"),
    [
        ("the cat", " sat on é", " sat on é</s>"),
        ("Answer: ", "yes", " yes</s>"),  # one token spans the boundary
        ("the cat", " sat</s>", " sat</s>"),
        ("the cat", "", "</s>"),
        ("the cat</s>", "", "</s>"),
    ],
)
def test_the_targets_are_the_completion_and_one_eos(read, tokenizer, keys, prompt, completion, targets):
    ((ids, labels),) = listed(read([dict(zip(keys, (prompt, completion), strict=True))]))
    assert tokenizer.decode(ids) == prompt + completion.removesuffix("</s>") + "</s>"
    assert tokenizer.decode([label for label in labels if label != -100]) == targets


def test_documents_are_joined_by_eos_and_cut_into_full_blocks(read, tokenizer):
    texts = ["the cat sat on the mat. " * 3, "", "yes or no", "a\u2028b c"]
    rows = listed(read([{"text": text} for text in texts], max_length=8))
    assert {len(ids) for ids, _ in rows[:-1]} == {8}
    assert tokenizer.decode([token for ids, _ in rows for token in ids]) == "".join(
        f"{text}</s>" for text in texts if text
    )
    assert all(ids == labels for ids, labels in rows)


def test_token_ids_are_used_as_they_are_and_need_no_tokenizer(read):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"input_ids": [0, 5, 6], "labels": [-100, -100, 9], "attention_mask": [0, 1, 1]},
    ]
    assert listed(read(rows, tokenizer=None)) == [
        [[5, 6, 7], [5, 6, 7]],
        [[5, 6], [-100, -100]],
        [[5, 6], [-100, 9]],
    ]


def test_overlong_rows_are_cut_dropped_or_refused(read):
    rows = [{"input_ids": [5, 6]}, {"input_ids": [5, 6, 7, 8]}]
    cut, dropped = read(rows, 3, "cut"), read(rows, 3, "drop")
    assert ([ids for ids, _ in listed(cut)], cut.overlong) == ([[5, 6], [5, 6, 7]], 1)
    assert ([ids for ids, _ in listed(dropped)], dropped.overlong) == ([[5, 6]], 1)
    with pytest.raises(plait.Refusal, match=r"line 2: the row has 4 tokens.*data\.max_length=4"):
        read(rows, 3, "error")


def test_a_file_as_windows_saves_it_gives_the_same_rows(read):
    clean = '{"text": "café"}\n{"prompt": "a", "completion": "b"}\n'
    assert listed(read("\ufeff" + clean.replace("\n", "\r\n \r\n").rstrip())) == listed(read(clean))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "open', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[", "JSON spread over lines"),
        ('["a"]', "a JSON list"),
        ('{"prompt": "a", "response": "b"}', "has 'prompt', 'response'.*`prompt` and `completion`"),
        ('{"prompt": "a", "completion": null}', r"'completion' \(null\)"),
        ('{"question": "a", "answer": 42}', "`answer` is a JSON int"),
        ('{"input_ids": [1, 2.5]}', "list of whole numbers"),
        ('{"input_ids": [1, 2], "labels": [2]}', "equally long"),
        ('{"input_ids": [1, 301]}', r"has 301.*0 to 300.*model\.config\.vocab_size=302"),
        ('{"input_ids": [1, 2], "labels": [-1, 2]}', "`labels` has -1"),
        ('{"text": "café"}'.encode("cp1252"), "UTF-8"),
        ('{"text": "a"}'.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_file_and_line(read, line, message):
    with pytest.raises(plait.Refusal, match=rf"rows\.jsonl, line 3: .*{message}"):
        read(b'{"text": "fine"}\n\n' + (line if isinstance(line, bytes) else line.encode()))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "it is empty"),
        ([{"input_ids": [5]}, {"input_ids": [5, 6], "labels": [5, -100]}], "none has a target"),
        ([{"prompt": "a long prompt " * 20, "completion": "b"}], r"longer than data\.max_length=64"),
    ],
)
def test_a_file_without_usable_rows_is_refused(read, rows, message):
    with pytest.raises(plait.Refusal, match=f"data.train=.* has no usable rows: .*{message}"):
        read(rows)


def test_text_without_a_tokenizer_is_refused(read):
    with pytest.raises(plait.Refusal, match=r"line 1: .*no tokenizer files"):
        read([{"text": "a"}], tokenizer=None)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(read):
    dataset = read([{"input_ids": [row, 1]} for row in range(10)])

    def order(shuffle, seed):
        return [batch["input_ids"][:, 0].tolist() for batch in islice(dataset.epochs(4, shuffle, seed), 6)]

    assert order(False, 0) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2
    shuffled = order(True, 0)
    first, second = ([row for batch in epoch for row in batch] for epoch in (shuffled[:3], shuffled[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert shuffled == order(True, 0) != order(True, 1)
