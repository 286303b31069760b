"""Optimizers that aren't elementwise, and what each does to the unmodified model in one process."""

import copy

import torch
from transformers.optimization import Adafactor

import plait
from plait.models.param_roles import parameter_roles, set_role
from tests.support.parity import ADAMW, named_parameters, reference_backward

CLIP = 0.5


def assign_roles(model):
    """Give a whole model's parameters the attributes that the engine gives its shards."""
    roles = parameter_roles(model)
    for name, parameter in model.named_parameters():
        set_role(parameter, roles[name], parameter.shape)


def muon(named):
    return plait.Muon(named, **ADAMW)


def adafactor(named):
    """The gradient of a key's bias is rounding alone, which the default of eps would blow up to a step."""
    return Adafactor(named, lr=1e-2, eps=(1e-8, 1e-3), weight_decay=0.1, scale_parameter=False, relative_step=False)


def torch_adafactor(named):
    return torch.optim.Adafactor(named, eps=(1e-4, 1e-3), weight_decay=0.1)


def adamw8bit(named):
    from plait.engine.optim.adamw8bit import ShardedAdamW8bit

    optimizer = ShardedAdamW8bit(named, **ADAMW)
    optimizer.args.min_8bit_size = 300
    return optimizer


class CountingLars(torch.optim.Optimizer):
    """Needs each tensor's norm and first values, and counts its calls in `state`."""

    def __init__(self, named):
        super().__init__(named, {"lr": 0.05})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["first"] = parameter.detach().clone()

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                update = parameter.grad + parameter - self.state[parameter]["first"]
                parameter -= 0.05 / self.state["calls"] * parameter.norm() / (update.norm() + 1e-3) * update


def train_alone(model, factory, batches):
    model = copy.deepcopy(model)
    assign_roles(model)
    optimizer = factory(list(named_parameters(model).items()))
    for batch in batches:
        optimizer.zero_grad()
        reference_backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return model


def train_resuming(model, factory, layouts, batches, folder, **options):
    """Make a step on each layout in turn, each from the checkpoint of the one before."""
    for number, (layout, batch) in enumerate(zip(layouts, batches, strict=True)):
        engine = plait.Engine(model, layout=layout, optimizer=factory, clip=CLIP, **{"precision": "fp64", **options})
        if number:
            engine.load(folder)
        engine.step(batch)
        if number + 1 < len(layouts):
            engine.save(folder)
    return engine


class Wrapped(torch.Tensor):
    """Stands for a library's quantized tensor."""


class WrappingSGD(torch.optim.SGD):
    """Keeps state in a subclass, and as torchao does only for large tensors whose size its block divides."""

    def step(self):
        super().step()
        for parameter in (own for group in self.param_groups for own in group["params"]):
            if parameter.numel() >= 1024 and parameter.numel() % 256 == 0:
                self.state[parameter]["codes"] = torch.zeros(1).as_subclass(Wrapped)
