"""The watchdog knows a wait by the decorators in `plait.watched`, and never by a file's path or a function's name."""

import ast
import gc
import inspect
import re
import shlex
import threading
import time
from pathlib import Path

import pytest
import torch

import plait
from plait import watched
from plait.distributed import flight_recorder, sync, watchdog
from plait.engine import engine

SOURCE = Path(plait.__file__).parent


def sample_inside(name, file, decorator=lambda function: function):
    """Sample a thread that is blocked in a function of this name and file."""
    functions, lock = {}, threading.Lock()
    exec(compile(f"def {name}(lock): lock.acquire()", file, "exec"), functions)
    thread = threading.Thread(target=decorator(functions[name]), args=(lock,))
    with lock:
        thread.start()
        while name not in [frame.function for frame in watchdog._stack_of(thread.ident)]:
            time.sleep(0.001)
        sample = watchdog.StackSample.of(thread.ident, torch.device("cpu"))
    thread.join()
    return sample.is_waiting, sample.waits_for_rank0, sample.engine_call


def test_a_decorated_function_is_known_under_any_name_and_in_any_file():
    assert sample_inside("a", "/moved.py", watched.waits(watched.Waits.FOR_RANKS)) == (True, False, None)
    assert sample_inside("b", "/moved.py", watched.waits(watched.Waits.FOR_RANK0)) == (False, True, None)
    assert sample_inside("c", "/moved.py", watched.engine_call("step")) == (False, False, "step")


@pytest.mark.parametrize(("name", "module"), [("step", engine), ("run_on_rank0", sync), ("wait", watchdog)])
def test_the_name_and_file_of_a_decorated_function_mean_nothing(name, module):
    assert sample_inside(name, module.__file__) == (False, False, None)


def test_the_engines_collective_methods_and_work_on_rank_0_are_decorated():
    methods = {name: own for name, own in vars(plait.Engine).items() if inspect.isfunction(own) and name[0] != "_"}
    del methods["without_adapters"]  # it has no collective
    calls = {name: watched.ENGINE_CALLS.get(inspect.unwrap(own).__code__) for name, own in methods.items()}
    assert calls == {name: name for name in methods}
    assert watched.ENGINE_CALLS[inspect.unwrap(plait.Engine.__init__).__code__] == "Engine"
    assert watched.WAITS[inspect.unwrap(sync.run_on_rank0).__code__] == watched.Waits.FOR_RANK0


def undecorated_waits(node, text, function=None):
    """Yield the line of each `x.wait()` whose innermost function has no `@waits`, and isn't a thread's target."""
    if isinstance(node, ast.FunctionDef) and re.search(rf"Thread\(target=(self\.)?{node.name}\b", text):
        return
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        function = node
    is_wait = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "wait" and not node.args
    if is_wait and not any(ast.unparse(each).startswith("waits(") for each in getattr(function, "decorator_list", ())):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from undecorated_waits(child, text, function)


def test_every_wait_for_an_asynchronous_collective_is_decorated():
    """`Work.wait` has no Python frame, so without a decorator the watchdog would take that rank for a busy one."""
    texts = {str(file.relative_to(SOURCE)): file.read_text() for file in SOURCE.rglob("*.py")}
    starts = ("isend", "irecv", "async_op=True")
    found = {
        file: [*undecorated_waits(ast.parse(text), text)]
        for file, text in texts.items()
        if any(start in text for start in starts)
    }
    assert len(found) >= 2
    assert {file: lines for file, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    ("own", "added", "is_enabled"),
    [
        ({}, {"TORCH_FR_BUFFER_SIZE": "2000"}, True),
        ({"TORCH_FR_BUFFER_SIZE": "0"}, {}, False),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "50"}, {}, True),
    ],
)
def test_the_flight_recorder_keeps_the_users_size(monkeypatch, own, added, is_enabled):
    monkeypatch.setattr("os.environ", variables := dict(own))
    flight_recorder.enable()
    assert (variables, flight_recorder.is_enabled()) == (own | added, is_enabled)


@pytest.mark.parametrize("variable", ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"])
def test_the_flight_recorder_keeps_the_users_prefix(monkeypatch, variable):
    monkeypatch.setattr("os.environ", {variable: "/my traces/job10"})
    command = flight_recorder.describe_dump(flight_recorder.dump_prefix("id"), is_complete=False).split("run: ")[1]
    assert shlex.split(command) == ["torchfrtrace", "/my traces", "--prefix", "job10", "--allow-incomplete-ranks"]


def test_no_garbage_is_collected_while_a_stack_is_read():
    """A finalizer would let the sampled thread free its frames, and Python 3.11 then crashes."""
    callers, thresholds = [], gc.get_threshold()

    def note(phase, info):
        callers.append(inspect.currentframe().f_back.f_code.co_name)

    def sample(depth):
        return sample(depth - 1) if depth else watched.frames_of(threading.get_ident())

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        frames = sample(50)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert len(frames) > 50 and gc.isenabled()
    assert "walk_stack" not in callers
