"""Draws a layout: a row for each data and context rank, a column for each stage, and in each cell the tensor ranks."""

from dataclasses import dataclass, replace
from math import gcd

from plait.config.layout import Layout, tensor_mesh_shape

Shown = list[int | None]
"""The indices along an axis that are drawn. `None` stands for those that are left out."""

_SHARDED = ("", "the optimizer state", "gradients and optimizer state", "parameters, gradients and optimizer state")


@dataclass(frozen=True)
class Diagram:
    layout: Layout

    @classmethod
    def of(cls, layout: Layout) -> "Diagram":
        """Layouts that differ only in what isn't drawn have equal diagrams."""
        layout = replace(layout, recompute=None, recompute_attention=None, offload_activations=None)
        return cls(replace(layout, tile_tokens=None, micro_batch_tokens=None, share_prefixes=None))

    @property
    def replica_count(self) -> int:
        """Without ZeRO every data rank is a replica, and all are drawn as one group."""
        return self.layout.replicas if self.layout.zero else 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return tensor_mesh_shape(self.layout) or (1, 1, self.layout.tensor)

    @property
    def replicas(self) -> Shown:
        return _shown(self.replica_count, 3)

    @property
    def stages(self) -> Shown:
        return _shown(self.layout.pipeline, 8 if self.layout.tensor <= 2 else 4 if self.shape[0] == 1 else 3)

    @property
    def layers(self) -> Shown:
        return _shown(self.shape[0], 4 if self.layout.pipeline == 1 else 3)

    @property
    def rows(self) -> Shown:
        return _shown(self.shape[1], 4)

    @property
    def columns(self) -> Shown:
        return _shown(self.shape[2], 8 if self.shape[1] == 1 and self.layout.pipeline <= 2 else 4)

    @property
    def shard_count(self) -> int:
        """Each data and context rank has a shard of the batch's tokens, and a row in the picture."""
        return self.layout.data_ranks * self.layout.context

    def shards(self, replica: int) -> Shown:
        size = self.shard_count // self.replica_count
        most = 3 if self.replica_count > 1 or self.shape[1] > 1 else 8 if size <= 8 else 4
        return [index if index is None else replica * size + index for index in _shown(size, most)]

    def label(self, shard: int) -> str:
        """Expert ranks are taken from neighbouring context ranks as far as sizes allow, and then from data ranks."""
        layout, both = self.layout, gcd(self.layout.expert, self.layout.context)
        data, context = divmod(shard, layout.context)
        expert = data % (layout.expert // both) * both + context % both
        axes = (
            ("data", data, layout.data_ranks),
            ("context", context, layout.context),
            ("expert", expert, layout.expert),
        )
        return ", ".join(f"{axis} {index}" for axis, index, size in axes if size > 1)

    def rank(self, stage: int, shard: int, layer: int, row: int, column: int) -> int:
        """Returns the rank at these coordinates, as `distributed/mesh.py` numbers them."""
        _, rows, columns = self.shape
        first = (stage * self.shard_count + shard) * self.layout.tensor
        return first + (layer * rows + row) * columns + column

    @property
    def heading(self) -> str:
        layout = self.layout
        axes = {
            "data": layout.data_ranks,
            "context": layout.context,
            "tensor": layout.tensor,
            "pipeline": layout.pipeline,
        }
        within = (
            {"context" if layout.context > 1 else "data": f" (expert {layout.expert:,})"} if layout.expert > 1 else {}
        )
        sizes = (f"{axis} {size:,}{within.get(axis, '')}" for axis, size in axes.items() if size > 1)
        product = " \N{MULTIPLICATION SIGN} ".join(sizes)
        return f"{layout.ranks:,} ranks: {product}" if product else "1 rank"

    @property
    def explanations(self) -> dict[str, str]:
        layout, lines = self.layout, {}
        if self.shard_count > 1:
            among = f", within each of {layout.replicas:,} replicas" if self.replica_count > 1 else " among them"
            unsharded = "Only the experts are sharded" if layout.expert > 1 else "Nothing is sharded"
            sharing = f"ZeRO-{layout.zero} shards {_SHARDED[layout.zero]}{among}" if layout.zero else unsharded
            data = [f"{layout.data_ranks:,} data ranks each take a part of the batch"] * (layout.data_ranks > 1)
            context = [f"{layout.context:,} context ranks each hold a part of every sequence"] * (layout.context > 1)
            lines["Rows"] = f"{', and '.join(data + context)}. {sharing}."
        if layout.expert > 1:
            ranks = "of these ranks" if layout.context > 1 else "neighbouring data ranks"
            lines["Experts"] = (
                f"Each block's experts are spread over {layout.expert:,} {ranks}, which send each other their tokens."
            )
        if layout.pipeline > 1:
            lines["Columns"] = (
                f"{layout.pipeline:,} pipeline ranks each run some of the blocks, "
                f"on the {layout.pipeline_schedule} schedule."
            )
        if layout.tensor > 1:
            sides = " \N{MULTIPLICATION SIGN} ".join(str(side) for side in self.shape if side > 1)
            form = "in a line" if layout.tensor_mode == "1d" else f"as a grid of {sides}"
            sequence = ", and norms and residuals along the sequence" if layout.sequence_parallel else ""
            lines["Cells"] = f"{layout.tensor:,} tensor ranks split each layer {form} ({layout.tensor_mode}){sequence}."
        return lines or {"Alone": "One rank holds the whole model, and takes the whole batch."}


def _shown(size: int, most: int) -> Shown:
    return [*range(size)] if size <= most else [*range(most - 2), None, size - 1]
