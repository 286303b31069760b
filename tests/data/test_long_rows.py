"""A long text has the tokenizer's own ids, and costs memory in proportion to its size."""

import random
import resource

import psutil
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import plait
from plait.data import tokenization
from plait.data.chats.messages import make_message
from plait.data.records import Chat, Document, PromptCompletion
from plait.data.tokenization import RecordTokenizer

WORDS = ["the", "cat", "Übung", "naïve", "日本語", "👩‍👧", "1234567", "\n\n", "    ", "a" * 9, "</s>", "it's", "==="]
SPLIT = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def drawn(count, joint=" "):
    return joint.join(random.Random(count).choices(WORDS, k=count))


def trained(kind):
    """After Llama 3's, Llama 2's, T5's and BERT's."""
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        steps = pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "one word":
        tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator([drawn(count) for count in range(40)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "one word", "unigram", "word pieces"])
def test_windows_give_the_ids_and_offsets_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(tokenization, "WINDOW", 1024)
    monkeypatch.setattr(tokenization, "OVERLAP", 256)
    tokenizer = trained(kind)
    runs = ("a" * 5001, "1234567" * 700, " " * 5000, "日本語" * 1500, "\n" + " " * 900 + "\n", "=" * 3001)
    texts = [drawn(2000), drawn(2001, ""), *runs, *(drawn(100) + run + drawn(300) for run in runs)]
    for add_special_tokens in (False, True):
        for text, found in zip(texts, tokenization.WindowedEncoder(tokenizer)(texts, add_special_tokens), strict=True):
            whole = tokenizer.encode(text, add_special_tokens=add_special_tokens)
            assert (list(found.ids), list(map(tuple, found.offsets))) == (whole.ids, whole.offsets), text[:20]


def lengths_under_a_cap(folder, size):
    tokenize = RecordTokenizer(AutoTokenizer.from_pretrained(folder), 301)

    def records(text):
        messages = [make_message("user", "a"), make_message("assistant", text)]
        return Document(text), PromptCompletion(text, " yes"), Chat(messages, (1,))

    list(tokenize([("row", record) for record in records("the cat")]))
    text = "the cat sat on the mat. " * (size // 24)
    cap, before = psutil.Process().memory_info().data + 40 * 2**20 + 20 * size, resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        return [next(tokenize([("row", record)])).row.shape[1] for record in records(text)]
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.slow
@pytest.mark.parametrize("size", [960_000, pytest.param(15_000_000, marks=pytest.mark.sweep)])
def test_a_long_row_is_tokenized_under_a_cap_on_memory(gpt2_folder, size):
    lengths = plait.launch(lengths_under_a_cap, 1, gpt2_folder, size, device="cpu")  # in a fresh process
    assert [length // 100 for length in lengths] == [size // 24 * 7 // 100] * 3
