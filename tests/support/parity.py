"""Holding any layout against the stock model in one process: loss, gradient norm and every gradient."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import plait
from plait.kernels.fp64 import exactly

TOLERANCES = {"fp32": 1e-5, "fp64": 1e-10}
DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


@dataclass
class Measured:
    loss: float
    grad_norm: float
    gradients: dict


class Revealing(torch.optim.Optimizer):
    """Overwrites each piece with its gradient, so that `full_state_dict` gives the gradients, unrounded."""

    def __init__(self, named):
        super().__init__(named, {})

    @torch.no_grad()
    def step(self):
        for piece in self.param_groups[0]["params"]:
            piece.copy_(torch.zeros_like(piece) if piece.grad is None else piece.grad)


def on_ranks(ranks, function, *args, device="cpu"):
    return function(*args) if ranks == 1 and device == "cpu" else plait.launch(function, ranks, *args, device=device)


def stock_output(model, batch, heads=None):
    """What a loss sees as `out`, from the stock forward on the whole batch."""
    keys = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    inputs = {key: batch[key] for key in keys if key in batch}
    output = model(**inputs, use_cache=False, output_hidden_states=True)
    labels = batch["labels"]
    mask = torch.nn.functional.pad(labels[:, 1:] != -100, (1, 0))
    distributions = output.logits.roll(1, dims=1).log_softmax(-1)
    hidden = output.hidden_states[-1]
    return SimpleNamespace(
        mask=mask,
        logprobs=distributions.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * mask,
        entropy=-(distributions.exp() * distributions).sum(-1) * mask,
        hidden=hidden,
        logits=output.logits,
        heads={name: head(hidden) for name, head in (heads or {}).items()},
    )


def cross_entropy(out, rows):
    return plait.Loss(sum=-out.logprobs.sum(), count=out.mask.sum())


def stock_backward(model, batch, loss=None, heads=None):
    with exactly(model.dtype):
        total = (loss or cross_entropy)(stock_output(model, batch, heads), batch)
        mean = total.sum / total.count
    mean.backward()
    return mean.item()


def named_parameters(model, heads=None):
    extra = torch.nn.ModuleDict(heads or {}).named_parameters(prefix="heads")
    return {name: parameter for name, parameter in [*model.named_parameters(), *extra] if parameter.requires_grad}


def measure_stock(model, batch, loss=None, heads=None):
    model, heads = copy.deepcopy((model, heads))
    value = stock_backward(model, batch, loss, heads)
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in named_parameters(model, heads).items()
    }
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()
    return Measured(value, norm, gradients)


def measure_engine(model, layout, batch, loss=None, local=False, **options):
    engine = plait.Engine(model, layout=layout, optimizer=Revealing, **options)
    result = engine.step(batch, loss, local=local)
    return Measured(result.loss, result.grad_norm, engine.full_state_dict())


def differences(measured, expected):
    """Each relative to the expected value; for gradients, to the largest of them all."""
    largest = max(gradient.abs().max().item() for gradient in expected.gradients.values())
    found = {
        "loss": abs(measured.loss / expected.loss - 1),
        "grad_norm": abs(measured.grad_norm / expected.grad_norm - 1),
    }
    for name, gradient in expected.gradients.items():
        found[name] = (measured.gradients[name] - gradient).abs().max().item() / largest
    return found


def assert_same(measured, expected, tolerance, what=""):
    wrong = {name: error for name, error in differences(measured, expected).items() if not error <= tolerance}
    assert not wrong, f"{what} differs from the stock model: {wrong}"


def assert_parity(model, layouts, batch, loss=None, heads=None, device="cpu", expected=None, **options):
    """All of `layouts` must need the same number of ranks. The model's dtype sets the precision."""
    precision = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
    options |= {"loss": loss, "heads": heads, "precision": precision, "device": device}

    def measure_all():
        return [measure_engine(model, layout, batch, **options) for layout in layouts]

    expected = expected or measure_stock(model, batch, loss, heads)
    for layout, measured in zip(layouts, on_ranks(layouts[0].ranks, measure_all, device=device), strict=True):
        assert_same(measured, expected, TOLERANCES[precision], layout)


def assert_same_weights(weights, model, heads=None, tolerance=1e-10):
    for name, parameter in named_parameters(model, heads).items():
        torch.testing.assert_close(
            weights[name],
            parameter.detach(),
            rtol=0,
            atol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_bit_equal(weights, others):
    assert weights.keys() == others.keys()
    assert [name for name in weights if not torch.equal(weights[name], others[name])] == []


def sgd(named):
    return torch.optim.SGD(named, lr=0.1)


def adamw(named):
    return torch.optim.AdamW(named, lr=1e-2, eps=1e-4, weight_decay=0.1)
