"""Draws a layout: a row for each data rank, a column for each stage, and in each cell the tensor ranks."""

from dataclasses import dataclass, replace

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
        return cls(replace(layout, recompute=None, micro_batch_tokens=None))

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

    def data_ranks(self, replica: int) -> Shown:
        size = self.layout.data_ranks // self.replica_count
        most = 3 if self.replica_count > 1 or self.shape[1] > 1 else 8 if size <= 8 else 4
        return [index if index is None else replica * size + index for index in _shown(size, most)]

    def label(self, data_rank: int) -> str:
        """Neighbouring data ranks share the experts among them."""
        experts = f", expert {data_rank % self.layout.expert}" if self.layout.expert > 1 else ""
        return f"data {data_rank}{experts}"

    def rank(self, stage: int, data_rank: int, layer: int, row: int, column: int) -> int:
        """Returns the rank at these coordinates, as `distributed/mesh.py` numbers them."""
        _, rows, columns = self.shape
        first = (stage * self.layout.data_ranks + data_rank) * self.layout.tensor
        return first + (layer * rows + row) * columns + column

    @property
    def heading(self) -> str:
        layout = self.layout
        axes = {"data": layout.data_ranks, "tensor": layout.tensor, "pipeline": layout.pipeline}
        within = {"data": f" (expert {layout.expert:,})"} if layout.expert > 1 else {}
        sizes = (f"{axis} {size:,}{within.get(axis, '')}" for axis, size in axes.items() if size > 1)
        product = " \N{MULTIPLICATION SIGN} ".join(sizes)
        return f"{layout.ranks:,} ranks: {product}" if product else "1 rank"

    @property
    def explanations(self) -> dict[str, str]:
        layout, lines = self.layout, {}
        if layout.data_ranks > 1:
            among = f", within each of {layout.replicas:,} replicas" if self.replica_count > 1 else " among them"
            unsharded = "Only the experts are sharded" if layout.expert > 1 else "Nothing is sharded"
            sharing = f"ZeRO-{layout.zero} shards {_SHARDED[layout.zero]}{among}" if layout.zero else unsharded
            lines["Rows"] = f"{layout.data_ranks:,} data ranks each take a part of the batch. {sharing}."
        if layout.expert > 1:
            lines["Experts"] = (
                f"Each block's experts are spread over {layout.expert:,} neighbouring data ranks, "
                "which send each other their tokens."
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
