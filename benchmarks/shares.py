"""How much of a model each tensor rank holds, beside an even share."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import plait
from benchmarks.workloads import RANKS, distilgpt2, fresh_llama


def held_over_share(model: str) -> list[float]:
    engine = plait.Engine(model, layout=plait.Layout(tensor=RANKS), optimizer=torch.optim.AdamW, device="cpu")
    held = torch.zeros(RANKS)
    held[engine.rank] = sum(piece.untyped_storage().nbytes() for piece in engine.optimizer.param_groups[0]["params"])
    dist.all_reduce(held)
    whole = sum(tensor.nbytes for tensor in set(engine.full_state_dict().values()))
    return (held / (whole / RANKS)).tolist()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="plait-shares-") as folder:
        for model in (fresh_llama, distilgpt2):
            shares = plait.launch(held_over_share, RANKS, model(Path(folder)), device="cpu")
            print(f"{model.__name__}: the ranks hold {', '.join(f'{share:.3f}' for share in shares)} times their share")


if __name__ == "__main__":
    main()
