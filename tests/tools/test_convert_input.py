"""Configs as people save them, broken ones, and drawn ones."""

import ast
import json
import random
import time

import json5
import pytest
import yaml

from plait.errors import Refusal
from plait.limits import SETTINGS_BYTES
from plait.tools.convert.conversion import convert
from plait.tools.convert.parsing import read_tree
from plait.training.recipes import read_recipe
from tests.tools.test_convert import CUBE, line_about, settings_of

DEEPSPEED = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "mics_shard_size": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-05, "betas": [0.9, 0.95], "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 0, "warmup_num_steps": 9, "total_num_steps": 90},
    },
}
ACCELERATE = {
    "distributed_type": "FSDP",
    "mixed_precision": "no",
    "num_processes": 8,
    "num_machines": 2,
    "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_activation_checkpointing": True},
    "parallelism_config": {"parallelism_config_dp_shard_size": 4, "parallelism_config_tp_size": 2},
}
COLOSSALAI = {
    "BATCH_SIZE": 4,
    "SEQ_LEN": 64,
    "NUM_MICRO_BATCHES": 2,
    "WORLD_SIZE": 32,
    "parallel": {"pipeline": 2, "tensor": {"size": 8, "mode": "2.5d", "depth": 2}},
    "zero": {"model_config": {"tensor_placement_policy": "auto"}},
    "optimizer": {"type": "HybridAdam", "lr": 1e-05},
    "model": {"checkpoint": True, "num_chunks": 2},
}
WRITERS = {
    "json": lambda tree: json.dumps(tree, indent=2),
    "yaml": lambda tree: yaml.safe_dump(tree, sort_keys=False),
    "py": lambda tree: "".join(f"{name} = {value!r}\n" for name, value in tree.items()),
}
SAMPLES = {"json": DEEPSPEED, "yaml": ACCELERATE, "py": COLOSSALAI}
ODD_VALUES = [None, True, False, 0, -1, 1, 3, 0.5, 1e30, 10**15, "", "auto", "cpu", "x\n\x1b[2J", [], [1], {}, {"a": 1}]


@pytest.fixture
def saved(tmp_path):
    def save(suffix, content):
        path = tmp_path / f"config.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def as_text(value):
    if isinstance(value, dict):
        return {key: as_text(inner) for key, inner in value.items()}
    return [as_text(inner) for inner in value] if isinstance(value, list) else str(value)


def places(tree, prefix=()):
    for key, value in tree.items():
        yield tree, (*prefix, key)
        if isinstance(value, dict):
            yield from places(value, (*prefix, key))


@pytest.mark.parametrize("suffix", SAMPLES)
def test_the_way_of_saving_changes_nothing(saved, suffix):
    clean = WRITERS[suffix](SAMPLES[suffix])
    variants = ["\ufeff" + clean, clean.encode("utf-16"), clean.replace("\n", "\r\n"), clean.replace("\n", "  \n\n")]
    variants += [WRITERS[suffix](as_text(SAMPLES[suffix]))]
    variants += {
        "json": [
            clean.replace("  ", "\t"),
            "/* a\nb */" + clean.replace("\n", " // c\n"),
            clean.replace("\n}", ",\n}"),
            clean.replace("{", '{"train_batch_size": 32,', 1),
            clean.replace(": 90", ": 9e1"),
        ],
        "yaml": [
            "---\n# a\n" + clean.replace("'no'", "no").replace("true", "yes"),
            clean + "num_machines: 2\n",
            "<<: &shared {num_processes: 8, num_machines: 1}\n" + clean.replace("num_processes: 8\n", ""),
        ],
        "py": ["BATCH_SIZE = 1\n" + clean, '"""A \\docstring."""\n' + clean],
    }[suffix]
    expected = convert(saved(suffix, clean)).recipe
    for variant in variants:
        assert convert(saved(suffix, variant)).recipe == expected, variant


def doubling(first, step):
    return first + "".join(step.format(level, level + 1) for level in range(30))


BAD = {
    "no settings": [("json", ""), ("json", "[1]"), ("yaml", "# nothing"), ("py", "import os")],
    "no setting of TRL": [("json", '{"model_type": "gpt2"}'), ("py", "x = 1")],
    "line 1 is not UTF-8": [("json", '{"fp16": "é"}'.encode("latin-1"))],
    "line 2 is not JSON": [("json", '{"a": 1\n"b": 2}')],
    "line 1 is not JSON": [("json", '{"a":' * 25 + "?"), ("json", "[" * 25 + "?")],
    "line 2 is not YAML: it has a tab": [("yaml", "fsdp_config:\n\tfsdp_version: 2")],
    "no-break space": [("yaml", "num_processes:\xa02\ndistributed_type: FSDP")],
    "gradient_clipping is nan": [("json", '{"gradient_clipping": NaN}')],
    "line 2 is not Python": [("py", "a = 1\nb = = 2")],
    "a is given twice": [("json", '{"a": 1, "a": 2}'), ("yaml", "a: 1\na: 2")],
    "no plain name": [("yaml", "num_processes: {{ gpus }}")],
    "train_batch_size is '0,5': input should be a number": [("json", '{"train_batch_size": "0,5"}')],
    "train_batch_size is True": [("json", '{"train_batch_size": true}')],
    "train_batch_size is a section": [("json", '{"train_batch_size": {"a": 1}}')],
    "fp16 is True: input should be a section": [("json", '{"fp16": true}')],
    "both enabled": [("json", '{"fp16": {"enabled": true}, "bf16": {"enabled": true}}')],
    "no distributed_type": [("yaml", "num_processes: 2")],
    "one of no, deepspeed": [("yaml", "distributed_type: FDSP")],
    "a cube of ranks": [("py", "parallel = dict(tensor=dict(size=4, mode='3d'))")],
    "less than or equal": [("py", "parallel = dict(tensor=dict(size=10**15, mode='2d'))")],
    "several plugins, in lines 2, 4": [("py", "if a:\n p = GeminiPlugin()\nelse:\n p = TorchDDPPlugin()")],
    "larger than 1 MiB": [("json", " " * (SETTINGS_BYTES + 1))],
    "more than 100 levels": [
        *((suffix, "[" * depth + "]" * depth) for suffix in ("json", "yaml") for depth in (101, 50_000)),
        ("yaml", "a: &a [*a]"),
        ("py", "a = " + "-" * 50_000 + "1"),
        ("py", "a = " + "1+" * 50_000 + "1"),
        ("py", "a = {}\na['a'] = a"),
    ],
    "more than 100,000 keys and values": [
        *((suffix, "a = "[: 4 * (suffix == "py")] + "[" + "1," * 400_000 + "]") for suffix in ("json", "yaml", "py")),
        ("yaml", doubling("a0: &a0 1\n", "a{1}: &a{1} [*a{0}, *a{0}]\n")),
        ("yaml", "a0: &a0 {b: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30))),
        ("py", doubling("a0 = 1\n", "a{1} = [a{0}, a{0}]\n")),
    ],
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_refused_at_once_with_its_cause(saved, cause):
    for suffix, content in BAD[cause]:
        start = time.process_time()
        with pytest.raises(Refusal, match=cause) as refusal:
            convert(saved(suffix, content))
        assert time.process_time() - start < 1
        assert f"config.{suffix}" in str(refusal.value)


def test_huge_arithmetic_is_left_alone(saved):
    conversion = convert(saved("py", "SEED = 1\nBATCH_SIZE = 9**9**9**9\nx = 'a' * 10**12\ny = 1 << 10**12"))
    assert "train.batch_size" not in settings_of(conversion)


def test_text_stays_text(saved):
    sly = "x\nlayout: {tensor: 9}\x1b[2J\u2028\u202e\ud800"
    tree = {"train_batch_size": 1, sly: sly, "optimizer": {"type": sly}}
    conversion = convert(saved("json", json.dumps(tree)))
    assert all(line.isprintable() for line in (*conversion.account, *conversion.notes))
    assert "tensor: 9" not in conversion.recipe
    with pytest.raises(Refusal) as refusal:
        convert(saved("json", json.dumps({"train_batch_size": sly})))
    assert str(refusal.value).isprintable()


def drawn_tree(draw, depth=0):
    def value():
        word = "".join(draw.choices("ab 07:#'\"\\{é\n", k=draw.randrange(6)))
        return drawn_tree(draw, depth + 1) if depth < 3 and draw.random() < 0.3 else draw.choice([word, [word], "no"])

    return {f"key{index}": value() for index in range(draw.randint(1, 4))}


@pytest.mark.parametrize("suffix", SAMPLES)
def test_drawn_trees_are_read_as_written(saved, suffix):
    for seed in range(30):
        tree = drawn_tree(random.Random(seed))
        assert read_tree(saved(suffix, WRITERS[suffix](tree))) == tree, seed


def test_drawn_arithmetic_equals_pythons(saved):
    def expression(draw, depth):
        if not depth:
            return draw.choice(["A", "-A", "3", "0.5", "2**3"])
        return f"({expression(draw, depth - 1)} {draw.choice(['+', '-', '*', '/', '//', '%'])} {draw.choice('A27')})"

    for seed in range(50):
        text = expression(random.Random(seed), seed % 6)
        assert read_tree(saved("py", f"A = 5\nB = {text}"))["B"] == eval(text, {"A": 5}), seed


@pytest.mark.parametrize("suffix", SAMPLES)
def test_drawn_edits_give_a_valid_recipe_and_a_full_account_or_a_refusal(saved, suffix):
    accepted = 0
    for seed in range(100):
        draw, tree = random.Random(seed), json.loads(json.dumps(SAMPLES[suffix]))
        for owner, place in draw.sample(list(places(tree)), draw.randint(1, 2)):
            owner[place[-1]] = json.loads(json.dumps(draw.choice(ODD_VALUES)))
        try:
            conversion = convert(saved(suffix, WRITERS[suffix](tree)))
        except Refusal as refusal:
            assert str(refusal).isprintable(), seed
            continue
        accepted += 1
        read_recipe(saved("recipe", conversion.recipe), ["model.name=a/b", "data.train=c"])
        for owner, place in places(tree):
            if not (isinstance(owner[place[-1]], dict) and owner[place[-1]]):
                assert line_about(conversion, ".".join(place)), seed
    assert accepted > 15


RESAVERS = {
    "json": lambda text: json.dumps(json5.loads(text)),
    "yaml": lambda text: yaml.safe_dump(yaml.safe_load(text), sort_keys=False),
    "py": lambda text: ast.unparse(ast.parse(text)),
}


@pytest.mark.filterwarnings("ignore:invalid")  # escapes and literals in the damaged Python
@pytest.mark.parametrize("suffix", SAMPLES)
def test_drawn_damage_is_refused_or_converted_as_the_formats_own_parser_reads_it(saved, suffix):
    clean, accepted = (CUBE if suffix == "py" else WRITERS[suffix](SAMPLES[suffix])).encode(), 0
    for seed in range(100):
        draw = random.Random(seed)
        start = draw.randrange(len(clean))
        noise = bytes(draw.choices(b"\0\t\n\x1b\xff \"'#&*!-.,:=[]{}()\\09ex", k=draw.randrange(3)))
        damaged = clean[:start] + noise + clean[start + draw.randrange(4) :]
        try:
            conversion = convert(saved(suffix, damaged))
        except Refusal as refusal:
            assert str(refusal).isprintable() and f"config.{suffix}" in str(refusal), seed
            continue
        accepted += 1
        assert conversion.recipe == convert(saved(suffix, RESAVERS[suffix](damaged.decode()))).recipe, seed
        read_recipe(saved("recipe", conversion.recipe), ["model.name=a/b", "data.train=c"])
    assert accepted > 15
