"""Cutting a block's graph at its uncompiled calls, and what a rank does when the compiler lets it down."""

import pytest
import torch
from torch import nn

from plait import Layout, compat
from plait.distributed.comm import uncompiled, with_adjoint
from plait.parallel import compile as compiling
from plait.parallel.recompute import checkpoint_modules
from tests.support.parity import logged_warnings


class Sine(torch.autograd.Function):
    """Its graphs are attributes of the traced one."""

    @staticmethod
    def forward(ctx, angles):
        ctx.save_for_backward(angles)
        return angles.sin()

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * ctx.saved_tensors[0].cos()


class Block(nn.Module):
    """It logs its stand-ins for collectives. The second branch doesn't read the first one's."""

    def __init__(self, name, log):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4))

        def collective(key):
            def logged(phase):
                return lambda tensor: log.append((name, key, phase)) or 2 * tensor

            return uncompiled(lambda tensor: with_adjoint(tensor, logged("forward"), logged("backward")))

        self.first, self.second = collective("first"), collective("second")
        self.fork = uncompiled(lambda: torch.manual_seed(len(name)) and None, lambda: None, is_local=True)

    def forward(self, hidden):
        one = self.first(Sine.apply(hidden * self.weight))
        other = nn.functional.dropout(hidden.cos(), 0.5)
        self.fork()
        return one + self.second(nn.functional.dropout(other.exp(), 0.5))


@pytest.fixture(autouse=True)
def short_blocks_are_compiled(monkeypatch):
    monkeypatch.setattr(compiling, "_MIN_TOKENS", 2)
    yield
    torch.compiler.reset()


def run(inputs, is_compiled):
    """As in a pipeline, all forward passes come before the first recomputation."""
    torch.manual_seed(0)
    log = []
    model = nn.Sequential(Block("a", log), Block("bb", log))
    if is_compiled:
        compiling.compile_blocks(model, in_pieces=True)
    checkpoint_modules(list(model), torch.float32)
    with logged_warnings() as said:
        outputs = [model(hidden) for hidden in inputs]
        grads = [torch.autograd.grad(output.sum(), list(model.parameters())) for output in outputs]
    return (outputs, grads), log, said


def hidden_states(*shapes):
    return [(torch.rand(*shape, 4) / 9).requires_grad_() for shape in shapes]


def differs(graph):
    return lambda *args: tuple(1.2 * each for each in graph(*args))


def saves_nothing(graph):
    def without_saving(*args):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            return graph(*args)

    return without_saving


def fails(graph):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("compiler", "reason", "compilations"),
    [(lambda graph: graph, None, 2), (differs, "differs", 2), (saves_nothing, "differs", 2), (fails, "for a block", 1)],
)
def test_collectives_and_random_numbers_are_those_of_eager_code(compiler, reason, compilations, monkeypatch):
    pieces, inputs = [], hidden_states((1, 5), (1, 8))
    monkeypatch.setattr(compat, "compile_subgraph", lambda graph, *_: pieces.append(graph) or compiler(graph))
    (expected, eager_log, _), (found, log, said) = run(inputs, False), run(inputs, True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (log, len(pieces)) == (eager_log, compilations)
    assert all(reason in warning for warning in said) and bool(said) == bool(reason)


def test_a_recomputation_stays_compiled_after_a_later_micro_batch_has_failed_to_compile(monkeypatch):
    pieces, inputs = [], hidden_states((1, 5), (2, 5))

    def compiler(graph, *_):
        pieces.append(graph)
        if len(pieces) > 2:
            fails(graph)
        return lambda *args: tuple(each * torch.ones_like(each) for each in graph(*args))  # which saves more

    monkeypatch.setattr(compat, "compile_subgraph", compiler)
    (expected, eager_log, _), (found, log, said) = run(inputs, False), run(inputs, True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert log == eager_log and said


@pytest.mark.parametrize(
    ("fields", "is_compiled"),
    [({"tensor": 2, "pipeline": 2, "context": 2}, True), ({"tensor": 4, "tensor_mode": "2d"}, False)],
)
def test_only_a_mesh_of_tensor_ranks_keeps_blocks_from_being_compiled(fields, is_compiled):
    reason = compiling.reason_not_to_compile(None, Layout(**fields), torch.bfloat16, "cuda", 10**9)
    assert reason is None if is_compiled else "2D tensor parallel" in reason
