"""A recomputed block sends its tokens to the experts that forward has sent them to."""

from functools import partial

import pytest
import torch
from torch import nn

from plait.distributed.comm import Group
from plait.models.moe import find_moe_layers
from plait.parallel.recompute import checkpoint_modules
from plait.parallel.routers import Routers, records_in
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import tiny


def moe_blocks(family):
    """The mixtures of a tiny model's last two layers. Their routers are watched, and their logits kept."""
    model = tiny_mixture(family, torch.float32) if family in MIXTURES else tiny(family, num_local_experts=4)
    layers = {model.get_submodule(layer.router): layer for layer in find_moe_layers(model.eval())}
    Routers(layers, dict.fromkeys(layers, 0), [], Group())
    return [module for module in model.modules() if hasattr(module, "experts")][-2:]


class RoundsOtherwise(nn.Module):
    """Moves the input of a block's router by `noise`, from its second call on."""

    def __init__(self, block, noise):
        super().__init__()
        self.block, self.noise, self.calls, self.chosen = block, noise, 0, []
        router = block.gate if hasattr(block, "gate") else block.router
        router.register_forward_pre_hook(lambda _, args: (args[0] + self.noise * (self.calls > 1),))
        block.experts.register_forward_pre_hook(lambda _, args: self.chosen.append(args[1:]))

    def forward(self, hidden):
        self.calls += 1
        output = self.block(hidden)
        return (output[0] if isinstance(output, tuple) else output).sin()


@pytest.mark.parametrize("family", [*MIXTURES, "phimoe"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_other_logits_get_the_same_experts_and_weights_that_belong_to_them(family, is_nested):
    hidden, noise = torch.randn(2, 1, 300, 24, generator=torch.Generator().manual_seed(0))
    block = RoundsOtherwise(moe_blocks(family)[0], 0.03 * noise[0])
    checkpoint_modules([block.block, block] if is_nested else [block], torch.float32)
    block(hidden).sum().backward()
    assert all(record.logits is None for record in records_in(block))
    with torch.no_grad():
        block(hidden)
    (experts, weights), *reruns, (unreplayed, _) = block.chosen
    assert not torch.equal(experts.sort().values, unreplayed.sort().values)
    assert len(reruns) == 1 + is_nested
    for rerun_experts, rerun_weights in reruns:
        assert torch.equal(rerun_experts, experts)
        assert (rerun_weights - weights).abs().mean() < 0.03 * weights.mean()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
@pytest.mark.slow
def test_compiled_routers_replay_and_share_one_graph(family, backend):
    def route(router, hidden, noise):
        _, weights, experts = router(hidden + noise)
        return weights.square(), experts

    torch.compiler.reset()
    compiled = torch.compile(route, fullgraph=True, backend=backend)
    hidden, noise = torch.randn(2, 300, 24, generator=torch.Generator().manual_seed(0))
    for index, block in enumerate(moe_blocks(family)):
        router, chosen = block.gate if hasattr(block, "gate") else block.router, []

        def forward(router, chosen, hidden):
            weights, experts = compiled(router, hidden, noise * len(chosen))
            chosen.append(experts)
            return weights.sin()

        block.forward = partial(forward, router, chosen)
        checkpoint_modules([block], torch.float32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = block(hidden)
            (record,) = records_in(block)
            assert torch.equal(record.experts, chosen[0]) and record.logits.requires_grad
            output.sum().backward()
        assert torch.equal(*chosen)
        assert not torch.equal(router(hidden + noise)[2], chosen[0])
