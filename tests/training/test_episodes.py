"""Episodes with tools, with a sampler that follows a script."""

import asyncio
import json
import sys
import threading

import pytest
import torch
from transformers import AutoTokenizer

from plait.data.dataset import Prompt
from plait.data.tokenization import RecordTokenizer
from plait.errors import PlaitError
from plait.training.objectives.ppo import estimate_advantages
from plait.training.rl.episodes import Player
from plait.training.rl.rewards.rewards import Completions
from plait.training.rl.sampler import Sample, SamplingOptions
from plait.training.rl.tools import Call, Toolbox, ToolSettings, ToolUse

# Like Qwen3's, it drops the thoughts of earlier replies.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def double(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    return 2 * x


class Counter:
    def reset(self, start, prompt):
        self.count = start
        return f" from {start}, after {len(prompt)}"

    def up(self) -> int:
        """Counts on."""
        self.count += 1
        return self.count


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def tokenizer(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder, chat_template=TEMPLATE)


def play(tokenizer, scripts, room=500, max_length=999, **keywords):
    """Each script has an episode's replies. They come letter by letter, as no tokenizer would write them."""
    asked, waiting = [], [list(script) for script in scripts]

    def sampler(prompts, images, per_prompt, seed, limits):
        asked.append((prompts, limits))
        replies = [script.pop(0) for script in waiting if script]
        ids = [[*(token for letter in reply for token in tokenizer.encode(letter)), 2] for reply in replies]
        limits = [limit for limit in limits for _ in range(per_prompt)]
        return [Sample(own[:limit], [-1.0] * len(own[:limit])) for own, limit in zip(ids, limits, strict=True)]

    tools = ToolUse(Toolbox(ToolSettings.of(keywords)), RecordTokenizer(tokenizer, 301))
    options = SamplingOptions({"max_new_tokens": room, "eos_token_id": [2]}, max_length, tokenizer)
    row = Prompt("line 1", "", {"start": 5, "other": 0}, [{"role": "user", "content": "Count"}])
    player = Player(sampler, options, tools, lambda _, work: work())
    return player.play({"prompts": [row]}, len(scripts), 0), asked


def test_sampled_tokens_stay_as_they_are_and_results_are_not_sampled(tokenizer):
    replies = ["<think>the cat</think>" + call("double", x=2) + call("double", x=3), "the mat"]
    (long, short), asked = play(tokenizer, [replies, ["no"]], tools=[double])

    def text(is_sampled):
        return [token for token, flag in zip(long.tokens, long.is_sampled, strict=True) if flag == is_sampled]

    assert tokenizer.decode(text(True)) == "</s>".join([*replies, ""])
    assert len(text(True)) == len("".join(replies)) + 2 > len(tokenizer.encode(tokenizer.decode(text(True))))
    assert tokenizer.decode(text(False)) == "user:<result>4</result>\n<result>6</result></s>assistant:"
    assert long.logprobs == [-1.0 * flag for flag in long.is_sampled]
    assert asked[1] == ([long.prompt + long.tokens[:-8]], [500 - len(long.tokens[:-8])])
    assert [own["content"] for own in long.messages] == ["", "4", "6", "the mat"]
    assert Completions([], [], [], [long.messages, short.messages]).replies == ["the mat", "no"]
    assert long.messages[0]["reasoning_content"] == "the cat"
    assert [(own.turns, own.tool_calls, own.truncated) for own in (long, short)] == [(2, 2, False), (1, 0, False)]


def test_the_calls_of_the_last_turn_are_not_run(tokenizer):
    (episode,), _ = play(tokenizer, [[call("double", x=1)] * 2], tools=[double], max_turns=2)
    assert (episode.turns, episode.tool_calls, episode.truncated, episode.is_sampled[-1]) == (2, 1, False, True)


def test_a_result_must_leave_room_for_a_token(tokenizer):
    script = [call("double", x=1), "yes"]
    (whole,), _ = play(tokenizer, [script], tools=[double])
    (cut,), _ = play(tokenizer, [script], room=len(whole.tokens) - 3, tools=[double])
    assert (cut.tokens, cut.truncated, cut.tool_overflow) == (whole.tokens[:-3], True, False)
    for limit in ({"room": len(whole.tokens) - 4}, {"max_length": len(whole.prompt + whole.tokens) - 4}):
        (dropped,), _ = play(tokenizer, [script[:1]], tools=[double], **limit)
        assert (all(dropped.is_sampled), len(dropped.messages)) == (True, 1)
        assert (dropped.truncated, dropped.tool_overflow) == (True, True)


def test_each_episode_has_an_environment_of_its_own(tokenizer):
    episodes, _ = play(tokenizer, [[call("up") * 3, ""], [call("up"), ""]], environment=Counter)
    assert [[own["content"] for own in each.messages[1:-1]] for each in episodes] == [["6", "7", "8"], ["6"]]
    assert tokenizer.decode(episodes[0].prompt).endswith("user:Count from 5, after 1</s>assistant:")
    assert "up: Counts on." in episodes[0].row.text
    with pytest.raises(PlaitError, match=r"line 1: with its tools and its observation.*raise data.max_length"):
        play(tokenizer, [[""]], max_length=len(episodes[0].prompt), environment=Counter)


def test_episodes_of_a_prompt_may_get_different_observations(tokenizer):
    numbers = iter(range(2))

    class Varied:
        def reset(self):
            return f" {next(numbers)}"

    episodes, asked = play(tokenizer, [["a"], ["b"]], environment=Varied, tool_concurrency=1)
    assert [tokenizer.decode(ids) for ids in asked[0][0]] == [f"user:Count {n}</s>assistant:" for n in range(2)]
    assert [tokenizer.decode(own.tokens) for own in episodes] == ["a</s>", "b</s>"]


def test_whatever_goes_wrong_is_the_calls_result():
    ended = threading.Event()

    def act(how: str) -> str:
        """Acts.

        Args:
            how: How.
        """
        return {"hang": ended.wait, "exit": sys.exit, "raise": lambda: 1 / 0, "stop": iter(()).__next__}[how]()

    async def sleep() -> str:
        """Sleeps."""
        await asyncio.sleep(99)

    calls = [Call("act", {"how": how}) for how in ("hang", "exit", "raise", "stop")]
    calls += [Call("sleep", {}), Call("fly", {}), Call("double", {"y": 1}), Call("double", "[1]")]
    toolbox = Toolbox(ToolSettings(tools=[act, sleep, double], tool_timeout=0.5))
    ((*failed, good),) = toolbox.run([(None, [*calls, Call("double", {"x": 4})])])
    ended.set()
    assert good == ("8", False)
    assert failed == [
        (str({"error": message}), True)
        for message in (
            "Tool act timed out after 0.5 seconds.",
            "it called sys.exit(None)",
            "division by zero",
            "it raised StopIteration",
            "Tool sleep timed out after 0.5 seconds.",
            "Tool fly not found. There are: act, sleep, double.",
            "double() got an unexpected keyword argument 'y'",
            "The arguments must be a JSON object.",
        )
    ]


def test_a_reset_that_fails_and_a_picture_as_a_result_end_the_run(tokenizer):
    class Broken:
        def reset(self, start):
            raise KeyError(start)

    def draw() -> list:
        """Draws."""
        return [{"type": "image", "image": object()}]

    with pytest.raises(PlaitError, match=r"reset, for line 1.*KeyError: 5"):
        play(tokenizer, [[""]], environment=Broken)
    with pytest.raises(PlaitError, match="draw has returned an image"):
        play(tokenizer, [[call("draw")]], tools=[draw])


def test_calls_run_at_the_same_time_and_on_one_loop():
    barrier, loops = threading.Barrier(4, timeout=20), set()

    def meet() -> int:
        """Waits for the others."""
        return barrier.wait()

    async def meet_async() -> int:
        """Waits for the others."""
        loops.add(asyncio.get_running_loop())
        return await asyncio.to_thread(barrier.wait)

    toolbox = Toolbox(ToolSettings(tools=[meet, meet_async]))
    for _ in range(2):
        results = toolbox.run([(None, [Call("meet", {}), Call("meet_async", {})])] * 2)
        assert sorted(own.content for each in results for own in each) == list("0123")
    assert len(loops) == 1


def test_an_environment_is_used_again_unless_a_call_is_stuck_in_it():
    ended = threading.Event()

    class Slow:
        def reset(self): ...

        def wait(self) -> bool:
            """Waits."""
            return ended.wait()

    toolbox, rows = Toolbox(ToolSettings(environment=Slow, tool_timeout=0.01)), [Prompt("", "", {}, [])] * 2
    numbers = [number for number, _ in toolbox.reset(rows)]
    stuck, free = map(toolbox.environment, numbers)
    toolbox.run([(numbers[0], [Call("wait", {})])])
    toolbox.release(numbers)
    again = [toolbox.environment(number) for number, _ in toolbox.reset(rows)]
    ended.set()
    assert (stuck in again, free in again) == (False, True)


def test_advantages_step_over_results():
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 0, 1, 0], [0, 0, 1, 1, 0, 0, 0, 0, 0]]).bool()
    rewards, values = torch.randn(2, *mask.shape, dtype=torch.float64) * mask
    expected = torch.zeros_like(values)
    for row in range(2):
        advantage = following = 0
        for at in reversed(mask[row].nonzero()[:, 0].tolist()):
            advantage = rewards[row, at] + 0.9 * following - values[row, at] + 0.9 * 0.8 * advantage
            expected[row, at], following = advantage, values[row, at]
    torch.testing.assert_close(estimate_advantages(rewards, values, mask, 0.9, 0.8), expected, rtol=0, atol=1e-12)
