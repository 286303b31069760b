"""What a tensor rank sends and saves for backward in one block, counted, beside the formulas of each mode's paper."""

import psutil
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import plait
from plait.config.layout import tensor_mesh_shape

WIDTH, HEADS, ROWS, LENGTH = 192, 48, 16, 128
LAYOUTS = [
    plait.Layout(tensor=4),
    plait.Layout(tensor=4, tensor_mode="2d"),
    plait.Layout(tensor=8),
    plait.Layout(tensor=8, sequence_parallel=True),
    plait.Layout(tensor=8, tensor_mode="2.5d", tensor_depth=2),
    plait.Layout(tensor=8, tensor_mode="3d"),
    plait.Layout(tensor=16),
    plait.Layout(tensor=16, tensor_mode="2d"),
]


def in_theory(layout: plait.Layout, tokens: int, width: int) -> tuple[float, float]:
    """Numbers sent and saved. docs/grids.md has the formulas in words."""
    ranks, activations, weights = layout.tensor, tokens * width, 12 * width**2
    if (shape := tensor_mesh_shape(layout)) is None:
        unsplit = 2 if layout.sequence_parallel else 4
        return 8 * activations * (ranks - 1) / ranks, activations * (unsplit + (16 - unsplit) / ranks)
    depth, side, _ = shape
    if layout.tensor_mode == "3d":
        return 3 * (side - 1) * (16 * activations + weights) / ranks, 16 * activations / ranks
    products = 3 * (side - 1) * (7 * activations / depth + weights) / side**2
    return products + (depth - 1) * weights / side**2, 16 * activations / ranks


def count_step(layout: plait.Layout, blocks: int) -> torch.Tensor:
    """The bytes that this rank writes to its sockets, and those of the distinct activations that autograd keeps."""
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=WIDTH, n_head=HEADS, n_layer=blocks, **no_dropout))
    engine = plait.Engine(model, layout=layout, optimizer=torch.optim.SGD, device="cpu")
    weights = {shard.untyped_storage() for shard in engine.optimizer.param_groups[0]["params"]}
    saved = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    before = psutil.Process().io_counters().write_chars
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        engine.step({"input_ids": torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) % 64})
    dist.barrier()
    sent = psutil.Process().io_counters().write_chars - before
    return torch.tensor([sent, sum(storage.nbytes() for storage in saved - weights)], dtype=torch.float64)


def count_block(layout: plait.Layout) -> list[float]:
    """The fullest rank's. Two depths differ by one block, and share the embedding and the head."""
    counts = count_step(layout, 3) - count_step(layout, 2)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return counts.tolist()


def main() -> None:
    print(f"GPT-2 in fp32, width {WIDTH}, {ROWS * LENGTH} tokens; MiB for one block on the fullest rank")
    line = "{:<16}{:>6}{:>8}{:>9}{:>7}{:>8}{:>9}{:>7}".format
    print(line("mode", "ranks", "sent", "formula", "ratio", "saved", "formula", "ratio"))
    for layout in LAYOUTS:
        whole = plait.Layout(**vars(layout) | {"recompute": 0, "micro_batch_tokens": ROWS * LENGTH})
        counted, cells = plait.launch(count_block, layout.ranks, whole, device="cpu"), []
        for count, numbers in zip(counted, in_theory(layout, ROWS * LENGTH, WIDTH), strict=True):
            cells += [f"{count / 2**20:.2f}", f"{4 * numbers / 2**20:.2f}", f"{count / (4 * numbers):.2f}"]
        print(
            line(layout.tensor_mode + (", sequence" if layout.sequence_parallel else ""), layout.ranks, *cells),
            flush=True,
        )


if __name__ == "__main__":
    main()
