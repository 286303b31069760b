"""The races: the model and rows of each, who takes part, and with which settings."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.workloads import (
    EOS,
    LEARNING_RATE,
    LONG_ROW_LENGTH,
    MIXTURE_VOCABULARY,
    MODEL,
    RANKS,
    ROWS_PER_STEP,
    SHALLOW_VOCABULARY,
    SMOLLM2,
    SMOLLM2_VOCABULARY,
    Row,
    distilgpt2,
    distilgpt2_without_dropout,
    fresh_hybrid,
    fresh_llama,
    fresh_mixture,
    full_rows,
    instruction_rows,
    larger_smollm2,
    shallow_smollm2,
    smollm2,
    with_adapter,
)

PLAIT = "plait"
ONE_RANK = f"{PLAIT}, one rank"

# Settings of glibc's allocator. The first is plait's own, and the second gives freed tensors back at once.
KEEPS_PAGES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
)
RETURNS_PAGES = "glibc.malloc.mmap_threshold=65536"

DATA = (f"layout.data={RANKS}",)
LEAN = (*DATA, "layout.zero=3", "layout.recompute=1", "layout.micro_batch_tokens=256")

FAST_ZERO = {"reduce_scatter": False, "contiguous_gradients": False, "overlap_comm": False}
LEAN_ZERO = {
    **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), 5_000_000),
    **dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 0),
    "overlap_comm": False,
}


@dataclass(frozen=True)
class Race:
    model: Callable[[Path], str]
    """Given a folder to work in, a name that every contestant can load."""
    rows: Callable[[int], list[Row]]
    layout: tuple[str, ...]
    peers: dict[str, tuple[str, ...]]
    """Each one's script in peers/, and its options."""
    allocator: str | None = KEEPS_PAGES
    """The peers'."""
    rows_per_step: int = ROWS_PER_STEP
    tolerance: float = 1e-4
    """Of the losses."""
    tokenizer: str | None = None
    """The model whose tokenizer reads a file of real instructions, if the race takes one."""
    is_for_memory: bool = False
    is_lora: bool = False
    """Whether the weights are frozen, under the adapter that `with_adapter` has saved."""
    other_layouts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Further entries of plait's."""
    reserves: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Other settings of the peers, which run only if `--peers` names them."""
    one_rank_threads: tuple[int, ...] = ()
    """plait also runs on a single rank, with each of these numbers of threads."""
    rounds: int = 3
    warm_up: int = 2
    steps: int = 5


def _peers(
    trainer: tuple[str, ...], trl: tuple[str, ...], sharded: tuple[str, ...], zero: dict[str, object] = FAST_ZERO
) -> dict[str, tuple[str, ...]]:
    stages = {
        f"ZeRO-{stage}": ("deepspeed_zero", f"--stage={stage}", f"--zero={json.dumps(zero)}", *sharded)
        for stage in (1, 2, 3)
    }
    return {
        "Trainer": ("trainer", "--bucket-view", *trainer),
        "SFTTrainer": ("trainer", "--trl", "--bucket-view", *trl),
        **stages,
        "FSDP2": ("fsdp2", *sharded),
    }


def _transformers(**config: object) -> tuple[str, ...]:
    return "distributed_config", f"--config={json.dumps(config)}"


def _ep_with_tensor(dispatch: str, **config: object) -> tuple[str, ...]:
    return *_transformers(ep_size=RANKS, ep_implementation=dispatch, tp_size=RANKS, **config), *_GROUPED


def _headline_races(prefix: str, model: Callable[[Path], str], tokenizer: str, last_id: int) -> dict[str, Race]:
    """Full rows, instruction rows, and LoRA on those."""

    def peers(*best: str) -> dict[str, tuple[str, ...]]:
        return _peers((_ONE,), best, best) | {
            "Trainer, compiled": ("trainer", "--bucket-view", *best),
            "transformers' FSDP": (*_transformers(fsdp_size=RANKS), *best),
            "transformers' tensor": (*_transformers(tp_size=RANKS), *best),
            "transformers' pipeline": _transformers(pp_size=RANKS),
        }

    padded, packed = (_FOUR, *_COMPILED), (_FOUR, "--padding-free", *_COMPILED)
    rows, on_rows = partial(instruction_rows, last_id=last_id), peers(*packed)
    adapting = {name: (*settings, "--lora") for name, settings in on_rows.items()}
    return {
        f"{prefix}full": Race(model, partial(full_rows, last_id=last_id), DATA, peers(*padded)),
        f"{prefix}instructions": Race(model, rows, DATA, on_rows, tokenizer=tokenizer),
        f"{prefix}lora": Race(partial(with_adapter, model), rows, DATA, adapting, tokenizer=tokenizer, is_lora=True),
    }


_ONE, _TWO, _FOUR = (f"--micro-batch={rows}" for rows in (1, 2, 4))
_DROPOUT_TOLERANCE = 0.02  # contestants draw different masks
_COMPILED = ("--compile", "blocks", "loss")
_LEANEST = (_ONE, "--recompute")
_GROUPED = (_FOUR, "--padding-free", "--experts=grouped_mm")
_TRAINER_FSDP = json.dumps({"fsdp": True, "fsdp_config": {"reshard_after_forward": False}})
_QLORA = ("trainer", "--trl", "--bucket-view", "--lora", "--nf4")
_EP = (*_transformers(ep_size=RANKS, ep_implementation="all_to_all", fsdp_size=RANKS), *_GROUPED)
_FAST_ZERO = f"--zero={json.dumps(FAST_ZERO)}"
_ULYSSES = ("deepspeed_ulysses", "--stage=1", _FAST_ZERO)
_LONG_ROWS = Race(
    shallow_smollm2,
    partial(full_rows, last_id=SHALLOW_VOCABULARY - 1, length=LONG_ROW_LENGTH),
    (f"layout.context={RANKS}",),
    {},
    rows_per_step=1,
    one_rank_threads=(1,),
    rounds=1,
    warm_up=1,
    steps=2,
)

# The peers' settings are the best of those that docs/performance.md lists as tried.
RACES = {
    **_headline_races("", smollm2, SMOLLM2, SMOLLM2_VOCABULARY - 1),
    **_headline_races("distilgpt2-", distilgpt2_without_dropout, MODEL, EOS),
    "hybrid": Race(
        fresh_hybrid,
        instruction_rows,
        DATA,
        {
            "Trainer": ("trainer", "--bucket-view", _FOUR),
            "Trainer, two rows": ("trainer", "--bucket-view", _TWO),
            "Trainer, one row": ("trainer", "--bucket-view", _ONE),
        },
        tokenizer=MODEL,
    ),
    "mixture": Race(
        fresh_mixture,
        partial(instruction_rows, last_id=MIXTURE_VOCABULARY - 1),
        DATA,
        {
            "Trainer": ("trainer", "--bucket-view", *_GROUPED),
            "Trainer, FSDP": ("trainer", f"--arguments={_TRAINER_FSDP}", *_GROUPED),
            "FSDP2": ("fsdp2", *_GROUPED),
            "EP, FSDP": _EP,
            "EP, tensor": _ep_with_tensor("all_to_all"),
        },
        other_layouts={"expert=2": (*DATA, f"layout.expert={RANKS}")},
        reserves={
            "EP, FSDP, resharding": (*_EP, "--reshard"),
            "EP, FSDP, eager": (*_EP, "--experts=eager"),
            "EP, FSDP, two rows": (*_EP, _TWO),
            "EP, FSDP, compiled": (*_EP, *_COMPILED),
            "EP, tensor, all-reduce": _ep_with_tensor("all_reduce"),
            "EP alone": _ep_with_tensor("all_to_all", tp_plan={}),
        },
    ),
    "qlora": Race(
        partial(with_adapter, larger_smollm2),
        partial(instruction_rows, last_id=SMOLLM2_VOCABULARY - 1),
        (*DATA, "model.quantize=nf4"),
        {"SFTTrainer": (*_QLORA, _FOUR), "SFTTrainer, recompute": (*_QLORA, _FOUR, "--recompute")},
        is_lora=True,
        other_layouts={"recompute": (*DATA, "model.quantize=nf4", "layout.recompute=1")},
        reserves={
            "SFTTrainer, two rows": (*_QLORA, _TWO),
            "SFTTrainer, one row": (*_QLORA, _ONE),
            "SFTTrainer, leanest": (*_QLORA, *_LEANEST),
            "SFTTrainer, compiled": (*_QLORA, _FOUR, "--compile", "blocks"),
        },
    ),
    "memory": Race(
        distilgpt2,
        full_rows,
        LEAN,
        _peers(_LEANEST, _LEANEST, _LEANEST, LEAN_ZERO) | {"FSDP2": ("fsdp2", *_LEANEST, "--reshard")},
        RETURNS_PAGES,
        rows_per_step=4,
        tolerance=_DROPOUT_TOLERANCE,
        is_for_memory=True,
    ),
    "tensor": Race(
        fresh_llama,
        full_rows,
        (f"layout.tensor={RANKS}",),
        {"torch": ("torch_tensor", _TWO), "transformers": _transformers(tp_size=RANKS)},
        None,
    ),
    "pipeline": Race(
        distilgpt2,
        full_rows,
        (f"layout.pipeline={RANKS}",),
        {
            "DeepSpeed": ("deepspeed_pipeline", "--micro-batch=1", "--first-stage=6"),
            "DeepSpeed, compiled": ("deepspeed_pipeline", "--micro-batch=1", "--first-stage=5", "--compile"),
        },
        None,
        tolerance=_DROPOUT_TOLERANCE,
    ),
    # DeepSpeed takes only numbers of heads that its ranks divide.
    "long-rows": replace(
        _LONG_ROWS,
        model=partial(shallow_smollm2, heads=6),
        peers={"DeepSpeed": _ULYSSES, "DeepSpeed, compiled": (*_ULYSSES, *_COMPILED)},
        one_rank_threads=(1, RANKS),
        reserves={
            "DeepSpeed, ZeRO-2": (*_ULYSSES, "--stage=2"),
            "DeepSpeed, ZeRO-3": (*_ULYSSES, "--stage=3"),
            "Accelerate": ("accelerate_ulysses", _FAST_ZERO),
            "Accelerate, compiled": ("accelerate_ulysses", _FAST_ZERO, *_COMPILED),
        },
    ),
    "uneven-heads": _LONG_ROWS,
}


@dataclass(frozen=True)
class Contestant:
    name: str
    python: str
    arguments: Callable[[str, Path, Path, int], list[str]]
    """What follows torchrun's own options, given the model, the rows file, a new output folder and a step's rows."""
    allocator: str | None = None
    ranks: int = RANKS
    threads: int = 1


def line_up(race: Race, peers_python: str) -> list[Contestant]:
    layouts = {PLAIT: race.layout} | {f"{PLAIT}, {name}": layout for name, layout in race.other_layouts.items()}
    own = [plait(layout, name, is_lora=race.is_lora) for name, layout in layouts.items()]
    for threads in race.one_rank_threads:
        name = ONE_RANK if threads == 1 else f"{PLAIT}, {threads} threads"
        own.append(replace(plait((), name), ranks=1, threads=threads))
    if race.is_for_memory:
        own.append(plait(race.layout, f"{PLAIT}, peers' allocator", race.allocator))
    return [*own, *(peer(name, settings, peers_python, race.allocator) for name, settings in race.peers.items())]


def plait(
    layout: tuple[str, ...], name: str = PLAIT, allocator: str | None = None, is_lora: bool = False
) -> Contestant:
    def arguments(model: str, rows: Path, output: Path, rows_per_step: int) -> list[str]:
        settings = {
            "model.name": model,
            "data.train": rows,
            "data.shuffle": "false",
            "train.batch_size": rows_per_step,
            "train.precision": "fp32",
            "train.device": "cpu",
            "optimizer.lr": LEARNING_RATE,
            "optimizer.schedule": "constant",
            "output.dir": output,
        }
        settings |= {"model.lora.adapter": f"{model}-adapter"} if is_lora else {}
        return ["-m", "plait", "train", *(f"{key}={value}" for key, value in settings.items()), *layout]

    return Contestant(name, sys.executable, arguments, allocator)


def peer(name: str, settings: tuple[str, ...], python: str, allocator: str | None) -> Contestant:
    def arguments(model: str, rows: Path, output: Path, rows_per_step: int) -> list[str]:
        script, *options = settings
        places = [model, str(rows), str(output)]
        return ["-m", f"benchmarks.peers.{script}", *places, f"--rows-per-step={rows_per_step}", *options]

    return Contestant(name, python, arguments, allocator)
