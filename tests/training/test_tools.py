"""Whole runs with tools. The toy model has a token for each of a few calls, and may sample little else."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

import plait
from plait.engine.engine import Engine
from plait.errors import Refusal
from plait.training import setup
from tests.support.marks import slow_except
from tests.support.models import save_tokenizer, tiny
from tests.support.objectives import run_of, weights_of, write_rows
from tests.support.parity import on_ranks
from tests.support.pictures import draw_picture
from tests.support.processors import open_processor, save_toy
from tests.support.runs import as_if_killed, assert_same_run, command, deterministic_metrics, metrics_of
from tests.support.vision import IMAGE

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ 'bot:' if add_generation_prompt }}"
CALLS = [f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in ("look", "up", "fail")]
CODE = '''
async def look() -> str:
    """Looks."""
    return "cat"

def fail() -> str:
    """Fails."""
    raise ValueError("no")

class Counter:
    def reset(self, start, **row):
        self.count = start
        return f" {start}"

    def up(self) -> int:
        """Counts."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count

def results(completions, environments):
    assert all(own.count >= 0 for own in environments)
    return [sum(message["role"] == "tool" for message in own) / 10 for own in completions]

def undocumented(x): ...

class NoReset: ...

class NoColumn:
    def reset(self, secret, **row): ...

class NoReward:
    def reset(self): ...
'''
ROWS = [{"messages": [{"role": "user", "content": "the cat" + " sat" * row}], "start": row} for row in range(4)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("caller"))
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(CALLS)
    tokenizer.save_pretrained(folder)
    tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(folder)
    return folder


def sampling_only_calls(tokenizer, size):
    allowed = {*tokenizer.convert_tokens_to_ids(CALLS), eos := tokenizer.eos_token_id}
    suppressed = sorted(set(range(size)) - allowed)
    return {"generate.suppress_tokens": suppressed, "generate.eos_token_id": eos, "generate.temperature": 2.0}


def run_with_tools(objective, model, folder):
    settings, file, tokenizer = (
        run_of(objective, model, folder),
        folder / "tools.py",
        AutoTokenizer.from_pretrained(model),
    )
    file.write_text(CODE)
    own = {"tools": [f"{file}:look", f"{file}:fail"], "environment": f"{file}:Counter", "reward": f"{file}:results"}
    settings |= {f"{objective}.{key}": value for key, value in (own | {"max_turns": 3}).items()}
    settings |= {"data.train": (rows := write_rows(folder / "rows.jsonl", ROWS)), "data.eval": rows}
    settings |= {"train.steps": 2, "train.batch_size": 2, "generate.max_new_tokens": 100, "output.save_every": 1}
    return settings | sampling_only_calls(tokenizer, len(tokenizer))


def samples_of(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


def recording_steps(batches):
    step = Engine.step
    return mock.patch.object(Engine, "step", lambda self, batch, loss: step(self, batches.append(batch) or batch, loss))


@pytest.mark.parametrize("objective", slow_except(["grpo", "ppo"], "grpo"))
def test_a_run_trains_on_replies_alone_and_resumes_to_the_same(objective, model, tmp_path):
    settings, batches = run_with_tools(objective, model, tmp_path), []
    with recording_steps(batches):
        run = plait.train(settings)
    tokenizer, first, line = AutoTokenizer.from_pretrained(run / "model"), batches[0], metrics_of(run)[0]
    mask, ids = first["completion_mask"], first["input_ids"]
    assert torch.equal(
        mask, torch.isin(ids, torch.tensor(tokenizer.convert_tokens_to_ids(CALLS))) | (mask & (ids == 2))
    )
    assert torch.equal(first["labels"] != -100, mask)
    assert (mask[:, 1:] & ~mask[:, :-1]).sum(1).tolist() == first["turns"].tolist()
    assert 1 < line["turns"] == first["turns"].double().mean() <= 3
    assert line["tools/call_frequency"] == first["tool_calls"].double().mean()
    assert 0 < metrics_of(run)[-1]["eval_tools/failure_frequency"] < 1
    for sample in samples_of(run):
        results = [own["content"] for own in sample["completion_messages"] if own["role"] == "tool"]
        assert all(f"<result>{text}</result>" in sample["completion"] for text in results)
        assert sample["rewards"]["results"] == len(results) / 10
        assert sample["rewards"]["Counter"] >= sample["start"] + sum(map(str.isdigit, results))
    if objective == "ppo":
        evaluated = json.loads(command("eval", run, "--json").stdout)
        assert evaluated["turns"] == metrics_of(run)[-1]["eval_turns"]
    tool = {"type": "function", "function": {"name": "look", "description": "Looks."}}
    assert "look: Looks." in tokenizer.apply_chat_template(ROWS[0]["messages"], tools=[tool], tokenize=False)

    killed = as_if_killed(run, tmp_path / "killed", 1)
    (tmp_path / "tools.py").write_text(CODE.replace('"cat"', '"mat"'))
    with pytest.raises(Refusal, match=r"the code of .*tools\.py has changed"):
        plait.train(settings | {"output.dir": str(killed)})
    (tmp_path / "tools.py").write_text(CODE)
    plait.train(settings | {"output.dir": str(killed)})
    assert_same_run(run, killed)
    assert samples_of(run) == samples_of(killed)


@pytest.mark.parametrize(
    ("objective", "layout", "more"),
    [
        pytest.param("ppo", {"data": 2, "zero": 3}, {}, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("grpo", {"tensor": 2}, {"model.lora": True}),
                ("grpo", {"pipeline": 2, "share_prefixes": True}, {"layout.share_prefixes": False}),
                ("ppo", {"context": 2}, {}),
            ]
        ),
    ],
    ids=str,
)
def test_a_layout_changes_nothing(objective, layout, more, model, tmp_path):
    settings = run_with_tools(objective, model, tmp_path) | more | {"data.eval": None}
    alone, spread = plait.train(settings), tmp_path / "spread"
    settings |= {f"layout.{key}": value for key, value in layout.items()} | {"output.dir": str(spread)}
    on_ranks(2, lambda: plait.train(settings))
    assert samples_of(alone) == samples_of(spread)
    assert deterministic_metrics(spread) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(alone)]
    torch.testing.assert_close(weights_of(spread), weights_of(alone), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grpo.tools": "{}:undocumented"}, "undocumented can't be described.*no docstring"),
        ({"grpo.tools": ["{}:look"] * 2}, "Two tools are called look"),
        ({"grpo.environment": "{}:NoReward", "grpo.reward": []}, "grpo.reward is required, since the environment"),
        ({"data.train": "plain"}, "line 1: the prompt is no chat"),
        ({"data.max_length": 60}, "leaves no room for new ones"),
        ({"grpo.tools": [], "grpo.environment": None}, "grpo.max_turns would have no effect"),
        ({"grpo.tools": "{}:Counter"}, "is no function. For a class, set `environment`"),
        ({"grpo.environment": "{}:NoReset"}, "has no reset"),
        ({"grpo.environment": "{}:NoColumn"}, "NoColumn can't be called: missing a required argument: 'secret'"),
    ],
)
def test_refusals_come_before_the_weights(changes, message, model, tmp_path):
    settings = run_with_tools("grpo", model, tmp_path)
    settings |= json.loads(json.dumps(changes).replace("{}", str(tmp_path / "tools.py")))
    if settings["data.train"] == "plain":
        settings["data.train"] = write_rows(tmp_path / "plain.jsonl", [{"prompt": "the cat"}])
    with mock.patch.object(setup, "build_engine", side_effect=AssertionError), pytest.raises(Refusal, match=message):
        plait.train(settings)


OBJECTIVE = '''
import plait

def look() -> str:
    """Looks."""
    return "cat"

class Imitate(plait.Objective):
    reads = "prompts"

    def __init__(self, setup):
        setup.open_tools(tools=[look])
        self.engine = setup.policy()
        self.rollouts = setup.rollouts(tools=[look], max_turns=2)

    def prepare(self, batch):
        return self.rollouts(batch, per_prompt=2)

    def loss(self, out, rows):
        return plait.Loss(-out.logprobs.sum(), out.mask.sum())
'''


def test_an_objective_of_ones_own_gives_functions_and_rows_keep_their_template_variables(model, tmp_path):
    (tmp_path / "own.py").write_text(OBJECTIVE)
    settings = {key: own for key, own in run_with_tools("grpo", model, tmp_path).items() if "grpo." not in key}
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"chat_template_kwargs": {"mood": "glad"}} for row in ROWS])
    settings |= {"train.objective": f"{tmp_path}/own.py:Imitate", "tokenizer.chat_template": "{{ mood }}" + TEMPLATE}
    run = plait.train(settings | {"data.train": rows, "data.eval": None, "train.steps": 1})
    assert all(own["prompt"].startswith("gladsystem:You can call these tools:\nlook") for own in samples_of(run))
    assert any("<result>" in own["completion"] for own in samples_of(run))
    assert "<result>" in AutoTokenizer.from_pretrained(run / "model").chat_template


@pytest.mark.slow
def test_every_turn_sees_the_prompts_images(model, tmp_path):
    save_toy("gemma3", toy := tmp_path / "toy", torch.float64)
    draw_picture(0, (16, 16), tmp_path / "0.png")
    parts = [{"type": "image"}, {"type": "text", "text": "the cat"}]
    rows = [{"messages": [{"role": "user", "content": parts}], "images": ["0.png"], "start": 1}, ROWS[0]]
    settings, batches = run_with_tools("grpo", model, tmp_path), []
    tokenizer = AutoTokenizer.from_pretrained(toy)
    tokenizer.add_tokens(CALLS)
    settings |= {"model.name": str(toy), "tokenizer.add_tokens": CALLS, "data.max_length": 400, "train.steps": 1}
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.eval": None}
    generate, shown = Engine.generate, []

    def spy(engine, ids, *arguments, **options):
        if len(ids):
            has_image = [own is not None for own in options.get("image_inputs", [None] * len(ids))]
            assert has_image == (ids == IMAGE).any(1).tolist()
            shown.append(any(has_image))
        return generate(engine, ids, *arguments, **options)

    with recording_steps(batches), mock.patch.object(Engine, "generate", spy):
        run = plait.train(settings | sampling_only_calls(tokenizer, len(tokenizer)))
    assert shown[:2] == [True, True]
    assert any(
        own is not None and turns > 1
        for own, turns in zip(*map(batches[0].get, ("image_inputs", "turns")), strict=True)
    )
    assert "<result>" in open_processor(run / "model").chat_template
