"""A backend for `torch.compile` that cuts a block's graph at its `uncompiled` calls, and compiles the pieces between.

Those calls keep their own autograd functions, and no piece holds a collective. So forward and backward reach the
collectives in the order of eager code, whatever the compiler does, and whether or not the other ranks compile.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from plait import compat
from plait.distributed.comm import trace_uncompiled

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def compile_pieces(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    """Return what runs in the place of `module`, with `compiler` applied to each piece that has something to fuse."""
    survey = _Survey(module)
    with compat.on_fake_tensors(inputs) as fakes, saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        survey.run(*fakes)
    levels, values = _levels(module.graph, survey), survey.env
    for node in module.graph.find_nodes(op="call_function", target=trace_uncompiled):
        _make_real(node, values[node])

    outer, placeholders = fx.Graph(), module.graph.find_nodes(op="placeholder")
    copies = {node: outer.placeholder(node.name) for node in placeholders}
    # A size such as `(length + 1) // 2` doesn't tell the compiler the length.
    sizes = [node for node in placeholders if isinstance(values[node], torch.SymInt)]
    in_order = sorted((node for node in module.graph.nodes if node in levels), key=levels.__getitem__)
    for level, group in groupby(in_order, levels.__getitem__):
        nodes = list(group)
        if level % 2 or len(survey.computing.intersection(nodes)) < 2:
            for node in nodes:
                copies[node] = _copy(outer, node, copies)
            continue
        read = (each for node in nodes for each in node.all_input_nodes if each.op != "get_attr")
        arguments = [*dict.fromkeys([*sizes, *(each for each in read if levels.get(each) != level)])]
        results = [node for node in nodes if any(levels.get(user) != level for user in node.users)]
        compiled = compiler(_extract(module, nodes, arguments, results), [values[node] for node in arguments])
        call = outer.call_function(_as_function(compiled), tuple(copies[node] for node in arguments))
        copies |= {node: outer.call_function(operator.getitem, (call, index)) for index, node in enumerate(results)}
    _copy(outer, module.graph.output_node(), copies)
    return fx.GraphModule(module, outer).forward


class _Survey(fx.Interpreter):
    """Runs a graph on fake tensors, to learn each node's value, and which operators it comes down to."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.computing: set[fx.Node] = set()
        """The nodes that launch a kernel."""
        self.with_effects: set[fx.Node] = set()
        """Those that draw random numbers, write into a tensor or switch a mode."""

    def run_node(self, n: fx.Node) -> Any:
        if n.target is trace_uncompiled and not torch.is_grad_enabled():
            raise NotImplementedError("A block switches gradients off around a call that can't be compiled.")
        with compat.recording_operators() as operators:
            value = super().run_node(n)
        if any("c10d" in each.namespace for each in operators):
            raise NotImplementedError("A block calls a collective of its own.")
        if not all(each.is_view for each in operators):
            self.computing.add(n)
        if n.is_impure() or any(map(compat.has_effects, operators)):
            self.with_effects.add(n)
        return value


def _levels(graph: fx.Graph, survey: _Survey) -> dict[fx.Node, int]:
    """Number the pieces 0, 2, 4 and so on, and give the uncompiled calls the odd numbers between them.

    Nothing passes a collective. A local call runs as early as its inputs and the nodes with effects allow. So the
    forks of the random stream cut only blocks that have dropout, and a gated MLP's activation stays in one piece.
    """
    levels: dict[fx.Node, int] = {}
    piece, call, effect = 0, -1, 0
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr", "output"):
            continue
        after = max((levels.get(each, 0) for each in node.all_input_nodes), default=0)
        if node.target is trace_uncompiled:
            is_local = node.args[2]
            levels[node] = call = max(after, call, effect if is_local else piece) | 1
            piece = piece if is_local else call + 1
        elif node.target is operator.getitem and isinstance(survey.env[node.args[0]], tuple | list):
            levels[node] = after  # only tensors and numbers pass between pieces
        else:
            level = max(after, piece, call if node in survey.with_effects else 0)
            levels[node] = piece = level + level % 2
            effect = piece if node in survey.with_effects else effect
    return levels


def _make_real(node: fx.Node, traced: Any) -> None:
    """Turn the trace of an uncompiled call into the call, and drop the empty tensors that described its results."""
    (handle, _, _, _, *args), before = node.args, node.all_input_nodes
    node.target = _as_function(partial(_call, [each.requires_grad for each in compat.tensors_in(traced)]))
    node.args = (handle, *args)
    for each in before:
        if not each.users:
            node.graph.erase_node(each)


def _call(require_grad: list[bool], handle: Any, *args: Any, **kwargs: Any) -> Any:
    """The pieces were compiled for contiguous results, and for those that require gradients as `require_grad` says."""
    if (returned := handle.function(*args, **kwargs)) is None:
        return None
    results = returned if isinstance(returned, tuple) else (returned,)
    assert all(is_known or not each.requires_grad for each, is_known in zip(results, require_grad, strict=True))
    results = tuple(each if 0 in each.stride() else each.contiguous() for each in results)
    return results if isinstance(returned, tuple) else results[0]


def _extract(
    module: fx.GraphModule, nodes: list[fx.Node], arguments: list[fx.Node], results: list[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in arguments}
    for node in nodes:
        copies[node] = _copy(graph, node, copies)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(module, graph)


def _copy(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """The subgraphs of autograd functions are attributes, which each graph reads for itself."""
    return graph.node_copy(node, lambda each: graph.node_copy(each) if each.op == "get_attr" else copies[each])


def _as_function(call: Callable[..., Any]) -> Callable[..., Any]:
    """A graph calls only what has a name."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return run
