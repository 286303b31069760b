"""Running the twin in some way, and holding its loss and gradients against the stock ones."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.config.layout import Layout
from plait.data.batch import NO_TARGET, Batch, InputLimits
from plait.data.packing import Packing, PackingMode, collate
from plait.distributed.comm import ThreadGroup, run_on_threads
from plait.distributed.mesh import MeshShape
from plait.errors import first_line
from plait.kernels.fp64 import force_fp64
from plait.models.moe import balancing_loss, find_routers, has_balancing_loss
from plait.models.positions import rotary_threshold
from plait.models.structure import find_layers, get_tensor, set_tensor, tensors_with_names, vocabulary_size
from plait.models.tiny import perturb, random_tokens
from plait.parallel.fuse import fuse_modules
from plait.parallel.model import CausalLMWithLoss, MicroBatchContext
from plait.parallel.output import Output, cross_entropy
from plait.parallel.parallelize import Outline, split_model
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StagePartition, placeholder
from plait.parallel.replace import replace_modules
from plait.parallel.sharding import ParamSpec, ShardingTable
from plait.parallel.tensor.sharder import Sharder
from plait.plan.edits import Edits, Factory

_ROW_LENGTHS = (19, 16, 8, 8, 2, 13, 4)
"""Even in short lanes the two of 8 share one, so that a row longer than the twin's windows starts mid-lane."""
_ALONE = 2
"""The last rows run alone: without neighbours or padding transformers may skip the mask, which is another path."""
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}
_UNCUT = StagePartition([])

LossAndGradients = tuple[torch.Tensor, dict[torch.Tensor, torch.Tensor]]
"""A loss, and each parameter's gradient."""


class CannotProbe(Exception):
    """Why nothing can be tried on this model's twin."""


@dataclass(frozen=True)
class ExecutionConfig:
    """How a model is run. The defaults are the stock path, which needs no probe."""

    attention: str = "eager"
    packing: PackingMode = PackingMode.ALONE
    backbone: str | None = None


class ParityRunner:
    """The reference is the twin with the plan's replacements, each row alone under eager attention."""

    def __init__(self, twin: Any, replacements: Mapping[str, Factory]) -> None:
        stock = tensors_with_names(twin)
        self.outline, vocabulary = Outline.of(twin), vocabulary_size(twin)
        self.layers, self._routers = find_layers(twin), find_routers(twin) if has_balancing_loss(twin) else {}
        present = dict(twin.named_modules())
        try:
            modules = replace_modules(twin, {name: new for name, new in replacements.items() if name in present}, 0)
        except Exception as error:
            raise CannotProbe(f"the plan's replacements fail on a shrunken model ({first_line(error)})") from error
        perturb(parameter for parameter in twin.parameters() if parameter not in stock)
        self._names = {paths[0]: stock.get(tensor, paths) for tensor, paths in tensors_with_names(twin).items()}

        ids = random_tokens(twin, (len(_ROW_LENGTHS), max(_ROW_LENGTHS)))
        mask = torch.arange(ids.shape[1]) < torch.tensor(_ROW_LENGTHS)[:, None]
        self._rows = [row[:length] for row, length in zip(ids, _ROW_LENGTHS, strict=True)]
        given = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, NO_TARGET)}
        self._batch = Batch(given, InputLimits(vocabulary))
        for self.dtype in _TOLERANCES:
            self.tiny, self.modules = copy.deepcopy((twin.eval(), modules))
            try:
                self._loss, self._gradients = _measure(self.tiny.to(self.dtype), self._run_stock)
            except Exception as error:
                failure = error
            else:
                self._largest = max(gradient.abs().max() for gradient in self._gradients.values() if gradient.numel())
                return
        raise CannotProbe(f"a shrunken model fails to run ({first_line(failure)})")

    @property
    def names(self) -> dict[torch.Tensor, list[str]]:
        """The stock names of the twin's tensors."""
        return {get_tensor(self.tiny, path): names for path, names in self._names.items()}

    def root(self, way: ExecutionConfig) -> CausalLMWithLoss:
        return self._root(self.tiny, self.modules, way)

    def matches(self, way: ExecutionConfig, staging: StagePartition = _UNCUT) -> bool:
        compat.set_attention(self.tiny, way.attention)
        root = self.root(way)
        try:
            loss, gradients = _measure(self.tiny, lambda: self._run(root, way, staging))
        except Exception:  # a way that crashes is as wrong as one that differs
            return False
        return self.is_close(loss, self._loss, self._loss) and all(
            self.is_close(gradients[parameter], expected, self._largest)
            for parameter, expected in self._gradients.items()
        )

    def fault(self, way: ExecutionConfig, edits: Edits, layout: Layout) -> str | None:
        """What goes wrong when `edits` are carried out on the layout's tensor ranks; `None` if nothing does."""
        compat.set_attention(self.tiny, way.attention)
        edits = [(name, edit) for name, edit in edits if name in self.modules]
        groups = ThreadGroup.connected(layout.tensor)
        try:
            built = [self._edited(way, edits, group, layout) for group in groups]
            roots, table = [root for root, _ in built], built[0][1]
            measured = run_on_threads(groups, lambda rank: _measure(roots[rank], lambda: self._run(roots[rank], way)))
        except Exception as error:
            return f"a shrunken model fails with {type(error).__name__}: {first_line(error).rstrip('.')}"
        if not all(self.is_close(loss, self._loss, self._loss) for loss, _ in measured):
            return "the loss changes"
        # Backward goes wrong from some point on, and the last parameter is nearest to that.
        for path, names in reversed(self._names.items()):
            if (expected := self._gradients.get(get_tensor(self.tiny, path))) is not None:
                entry = table[names[0]]
                own = [
                    found[get_tensor(root.model, entry.path)] for root, (_, found) in zip(roots, measured, strict=True)
                ]
                if not self._gradients_agree(entry, own, expected):
                    return f"the gradient of {entry.name} changes"
        return None

    def _root(self, twin: Any, modules: Mapping[str, nn.Module], way: ExecutionConfig) -> CausalLMWithLoss:
        root = CausalLMWithLoss(twin, {}, self.dtype)
        root.backbone, root.routers = way.backbone, {modules[name]: place for name, place in self._routers.items()}
        return root

    def _edited(
        self, way: ExecutionConfig, edits: Edits, group: ThreadGroup, layout: Layout
    ) -> tuple[CausalLMWithLoss, ShardingTable]:
        twin, modules = copy.deepcopy((self.tiny, self.modules))
        root = self._root(twin, modules, way)
        table = {
            names[0]: ParamSpec.replicated(names, get_tensor(twin, path), path, True, MeshShape(tensor=group.size))
            for path, names in self._names.items()
        }
        cutter = Sharder(twin, modules, table, group.rank, lambda rank: rank)
        root.tp_state = split_model(cutter, edits, self.outline, layout, group)
        fuse_modules(edits, twin, modules, table)
        return root, table

    def _gradients_agree(self, entry: ParamSpec, by_rank: list[torch.Tensor], expected: torch.Tensor) -> bool:
        for rectangle in entry.chunks:
            copies = torch.stack([by_rank[rank][own.index] for rank, own in rectangle.holders.items()])
            if not self.is_close(
                copies.sum(0) if entry.partial_axes else copies, expected[rectangle.region.index], self._largest
            ):
                return False
        return True

    def is_close(self, got: torch.Tensor, expected: torch.Tensor, scale: torch.Tensor) -> bool:
        return bool(((got - expected).abs() <= _TOLERANCES[self.dtype] * scale.abs()).all())

    def _run_stock(self) -> torch.Tensor:
        with force_fp64(self.dtype):
            logits = [
                self.tiny(input_ids=row[None], use_cache=False, return_dict=True).logits[0, :-1] for row in self._rows
            ]
            targets = [row[1:] for row in self._rows]
            loss = nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets), reduction="sum")
            for row in self._rows if has_balancing_loss(self.tiny) else ():
                loss = loss + (len(row) - 1) * balancing_loss(self.tiny, row[None])
            return loss

    def _run(self, root: CausalLMWithLoss, way: ExecutionConfig, staging: StagePartition = _UNCUT) -> torch.Tensor:
        def work(output: Output) -> torch.Tensor:
            return cross_entropy(output, scale=1.0)[0]

        threshold, lanes = rotary_threshold(self.tiny.config), root.tp_state.activations.batch_multiple
        packing = Packing(way.packing, budget=1024, alone_beyond=threshold, batch_multiple=lanes)
        rows = sorted(packing.shares(self._batch, 1)[0], key=lambda bundle: bundle.indices)
        bundles = packing.fill(rows[:-_ALONE]) + rows[-_ALONE:]
        micro_batches = [collate(self._batch, bundle, packing, torch.device("cpu")) for bundle in bundles]
        parcels: list[FlatTree | None] = [None] * len(micro_batches)
        for stage in staging.stages:
            contexts = [
                MicroBatchContext(micro, stage, work, own) for micro, own in zip(micro_batches, parcels, strict=True)
            ]
            with self._holding_only(staging, stage.index):
                losses = [root(context) for context in contexts]
            parcels = [context.to_send for context in contexts]
        return torch.stack(losses).sum()

    @contextmanager
    def _holding_only(self, staging: StagePartition, stage: int) -> Iterator[None]:
        paths = tensors_with_names(self.tiny)
        absent = [tensor for tensor, names in self.names.items() if stage not in staging.users(names, tensor)]
        stock = {path: tensor for tensor in absent for path in paths[tensor]}
        try:
            for path, tensor in stock.items():
                set_tensor(self.tiny, path, placeholder(tensor, self.dtype, tensor.device))
            yield
        finally:
            for path, tensor in stock.items():
                set_tensor(self.tiny, path, tensor)


def _measure(model: nn.Module, run: Callable[[], torch.Tensor]) -> LossAndGradients:
    trained: list[torch.Tensor] = [each.requires_grad_() for each in model.parameters() if each.is_floating_point()]
    loss = run()
    return loss.detach(), dict(zip(trained, torch.autograd.grad(loss, trained, materialize_grads=True), strict=True))
