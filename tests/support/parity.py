"""Comparing a layout's loss, gradient norm and gradients with the reference: the unmodified model in one process."""

import copy
import logging
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import plait
from plait.distributed.sync import all_gather_call
from plait.kernels.fp64 import force_fp64
from plait.models.structure import get_tensor
from plait.parallel import sharding as tables
from tests.support import pool

TOLERANCES = {"fp32": 1e-5, "fp64": 1e-10}
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


@dataclass
class Measured:
    loss: float
    grad_norm: float
    gradients: dict
    warnings: list = field(default_factory=list)


class GradientsAsWeights(torch.optim.Optimizer):
    """Overwrites each shard with its gradient, so that `full_state_dict` gives the gradients, unrounded."""

    def __init__(self, named):
        super().__init__(named, {})

    @torch.no_grad()
    def step(self):
        for shard in self.param_groups[0]["params"]:
            shard.copy_(torch.zeros_like(shard) if shard.grad is None else shard.grad)


@contextmanager
def logged_warnings():
    """The warnings that plait logs."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("plait").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("plait").removeHandler(handler)


def on_ranks(ranks, function, *args, device="cpu"):
    """Run `function` on pooled ranks, or in this process if one CPU rank is enough."""
    return function(*args) if ranks == 1 and device == "cpu" else pool.launch(function, ranks, *args, device=device)


def reference_output(model, batch, heads=None):
    """What a loss sees as `out`, from the model's own forward on the whole batch."""
    keys = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "pixel_values")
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


def reference_backward(model, batch, loss=None, heads=None):
    with force_fp64(model.dtype):
        total = (loss or cross_entropy)(reference_output(model, batch, heads), batch)
        mean = total.sum / total.count
    mean.backward()
    return mean.item()


def named_parameters(model, heads=None):
    extra = torch.nn.ModuleDict(heads or {}).named_parameters(prefix="heads")
    return {name: parameter for name, parameter in [*model.named_parameters(), *extra] if parameter.requires_grad}


def measure_reference(model, batch, loss=None, heads=None):
    model, heads = copy.deepcopy((model, heads))
    value = reference_backward(model, batch, loss, heads)
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in named_parameters(model, heads).items()
    }
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()
    return Measured(value, norm, gradients)


def next_token_loss(model, ids, labels):
    logits = model(input_ids=ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])


def measure_row_by_row(model, batch, row_loss=next_token_loss):
    """For models that let padding or neighbours change a row. Each row's mean loss is weighted by its targets."""
    model, total, targets = copy.deepcopy(model), 0, (batch["labels"] != -100).sum(1)
    with force_fp64(model.dtype):
        for ids, mask, labels, count in zip(*batch.values(), targets, strict=True):
            if count:
                total = total + row_loss(model, ids[None, : mask.sum()], labels[None, : mask.sum()]) * count
    loss, named = total / targets.sum(), named_parameters(model)
    gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    norm = torch.nn.utils.get_total_norm([gradient.double() for gradient in gradients]).item()
    return Measured(loss.item(), norm, dict(zip(named, gradients, strict=True)))


def measure_engine(model, layout, batch, loss=None, local=False, **options):
    with logged_warnings() as said:
        engine = plait.Engine(model, layout=layout, optimizer=GradientsAsWeights, **options)
    result = engine.step(batch, loss, local=local)
    return Measured(result.loss, result.grad_norm, engine.full_state_dict(), said)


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
    assert not wrong, f"{what} differs from the reference: {wrong}"


def assert_parity(models, layouts, batch, loss=None, heads=None, device="cpu", expected=None, whole=None, **options):
    """Compare one model or a list of them with the reference, on `layouts` that all need as many ranks.

    The models' dtype sets the precision. `whole` is as in `assert_all_is_sharded`.
    """
    models = models if isinstance(models, list) else [models]
    precision = next(name for name, dtype in DTYPES.items() if dtype == models[0].dtype)
    options |= {"loss": loss, "heads": heads, "precision": precision, "device": device}

    def measure_all():
        return [[measure_engine(model, layout, batch, **options) for layout in layouts] for model in models]

    for model, by_layout in zip(models, on_ranks(layouts[0].ranks, measure_all, device=device), strict=True):
        reference = expected or measure_reference(model, batch, loss, heads)
        for layout, measured in zip(layouts, by_layout, strict=True):
            what = f"{type(model).__name__} under {layout}"
            assert_same(measured, reference, TOLERANCES[precision], what)
            assert_all_is_sharded(measured.warnings, whole, what)


def assert_all_is_sharded(warnings, whole=None, what=""):
    """An axis that shards nothing would pass too easily. `whole` must match the warnings that say so, if any do."""
    unsharded = " ".join(warning for warning in warnings if re.search("tensor rank|Sequence par", warning))
    assert re.search(whole, unsharded) if whole else not unsharded, f"{what}: {unsharded}"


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
    return torch.optim.AdamW(named, **ADAMW)


def train_reference(model, batches, clip=None):
    """A copy of the model after a step of `adamw` on each batch."""
    model = copy.deepcopy(model)
    optimizer = adamw(list(named_parameters(model).items()))
    for batch in batches:
        optimizer.zero_grad()
        reference_backward(model, batch)
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > 5 * clip
        optimizer.step()
    return model


def assert_replicas_are_bit_equal(engine):
    """Compare all regions that several ranks hold, and return how many there are."""
    table, root = engine._model.table, engine._model.root
    own = {
        (entry.name, chunk.region): tables.to_local(get_tensor(root, entry.path))[
            chunk.holders[engine.rank].index
        ].clone()
        for entry in table.values()
        for chunk in entry.chunks
        if entry.trains and engine.rank in chunk.holders and len(chunk.holders) > 1
    }
    gathered = all_gather_call("replicas", lambda: own)
    assert [key for other in gathered for key in other if key in own and not torch.equal(own[key], other[key])] == []
    return len({key for other in gathered for key in other})
