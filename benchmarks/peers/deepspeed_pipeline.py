"""Train GPT-2 in DeepSpeed's pipeline, rewritten as its list of layers, with the embedding and the head tied."""

from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn
from transformers import AutoModelForCausalLM

from benchmarks.peers.common import Metrics, padded, parser_for, read_steps
from benchmarks.workloads import LEARNING_RATE, RANKS, in_groups


class Positions(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.table, self.dropout = body.wpe, body.drop

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.dropout(hidden + self.table(torch.arange(hidden.shape[1])))


class CutAt(PipelineModule):
    """DeepSpeed's own partitions count parameters or layers, and so take the embedding for as dear as the head."""

    def __init__(self, start: int, **options: object) -> None:
        self._start = start
        super().__init__(**options)

    def _partition_layers(self, method: str = "") -> None:
        self.parts = [0, self._start, len(self._layer_specs)]
        self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])


def head(embedding: nn.Embedding, hidden: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(hidden, embedding.weight)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--first-stage", type=int, required=True, help="blocks before the cut")
    parser.add_argument("--compile", action="store_true", help="torch.compile each block, and the loss")
    options = parser.parse_args()
    deepspeed.init_distributed("gloo")
    body = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train().transformer
    for block in body.h if options.compile else ():
        block.compile()
    tokens = partial(TiedLayerSpec, "tokens", nn.Embedding, *body.wte.weight.shape, _weight=body.wte.weight.detach())
    layers = [tokens(), Positions(body), *body.h, body.ln_f, tokens(forward_fn=head)]
    loss = torch.compile(cross_entropy) if options.compile else cross_entropy
    model = CutAt(2 + options.first_stage, layers=layers, num_stages=RANKS, loss_fn=loss)
    settings = {
        "train_batch_size": options.rows_per_step,
        "train_micro_batch_size_per_gpu": options.micro_batch,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
    }
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    steps = read_steps(options)
    metrics = Metrics(options.output, steps)
    for step in steps:
        micro_batches = [padded(rows) for rows in in_groups(step, options.micro_batch)]
        metrics.stepped(engine.train_batch(iter(micro_batches)).item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
