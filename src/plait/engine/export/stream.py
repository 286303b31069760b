"""Streaming an engine's weights to another program, block by block and in the form of a merged export."""

from collections.abc import Callable
from functools import partial

import torch

from plait.engine.engine import Engine
from plait.engine.export.exporter import gather_block
from plait.engine.export.writers import group_by_block, in_stored_order, with_adapter
from plait.models.lora_layers import base_weight_name
from plait.models.moe import selection_biases
from plait.models.weights import KeyMapping

Receiver = Callable[[str, torch.Tensor], None]


class WeightStream:
    """Gives floating tensors under the keys and in the dtypes of the model's weights files, with adapters merged."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._source, table = engine, engine._source, engine._model.table
        source = self._source
        self._mapping = KeyMapping(source.whole_model, source.stored_keys)
        # A parameter that the files lack must reach the receiver, if only to be refused. Such a buffer is computed.
        wanted = {name for name, _ in source.hf_model.named_parameters()}
        wanted |= {
            name for name in source.hf_model.state_dict() if name in source.stored_dtypes or not source.stored_keys
        }
        self._weights = wanted = {name for name in wanted if base_weight_name(name) == name} - source.rounded
        saved = [name for name, spec in table.items() if spec.saved and spec.dtype.is_floating_point]
        self._blocks = group_by_block((name for name in saved if base_weight_name(name) in wanted), source.hf_model)
        self._changing = {base_weight_name(name) for name in saved if table[name].trains}
        self._changing.update(selection_biases(source.hf_model) if engine._runner.router_bias else ())
        self._plain = {name for key, name in self._mapping.names.items() if key not in self._mapping.converters}

    def send(self, changing: Receiver, fixed: Receiver | None = None) -> None:
        """Call `changing` on rank 0 with each tensor that an update can change, and `fixed` with the others, if given.

        Rank 0 holds one block at a time. All ranks must call this together.
        """
        engine = self._engine
        gather = partial(gather_block, engine._model, engine._mesh, self._source, engine._base)
        for block in self._blocks:
            own = {base_weight_name(name) for name in block}
            moving = own & self._changing
            if moving - self._plain:  # a conversion may need several tensors for one key
                moving |= own - self._plain
            for receiver, weights in ((changing, moving), (fixed, own - moving)):
                if receiver and weights:
                    gather([name for name in block if base_weight_name(name) in weights], partial(self._give, receiver))

    def _give(self, receiver: Receiver, tensors: dict[str, torch.Tensor]) -> None:
        source = self._source
        merged = {
            name: with_adapter(source.whole_model, source.adapters, name, tensors).to(
                source.stored_dtypes.get(name) or source.main_dtype
            )
            for name in tensors
            if name in self._weights
        }
        transposed = {key: list(shape) for key, shape in source.transposed_shapes.items()}
        for key, tensor in self._mapping.to_stored(merged).items():
            receiver(key, in_stored_order(key, tensor, transposed))
