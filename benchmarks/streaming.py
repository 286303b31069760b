"""What `data.streaming` costs: the seconds and the memory up to the first step on two corpora, and a step's time.

The model is tiny, so that it hides neither. It runs on one thread. An ordinary and a streamed run take their steps at
the same time, since a machine's speed drifts by more than streaming costs.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks.tokenizing import write_chats

BATCH_SIZE, WARMUP_STEPS = 2, 5
SEED_MEGABYTES = 4
"""A corpus repeats so many, since drawing a gigabyte of words would take minutes. Streaming keeps nothing of a row."""


def save_model(folder: Path, text: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    (bpe := ByteLevelBPETokenizer()).train([str(text)], 2048, special_tokens=["</s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=2048, bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(folder)


def write_corpus(file: Path, seed: Path, megabytes: int) -> Path:
    rows = seed.read_bytes()
    with file.open("wb") as out:
        for _ in range(max(1, megabytes // SEED_MEGABYTES)):
            out.write(rows)
    return file


def settings_for(folder: Path, corpus: Path, streaming: bool, shuffle: bool) -> list[str]:
    data = {"train": corpus, "streaming": str(streaming).lower(), "shuffle": str(shuffle).lower(), "max_length": 2048}
    train = {"batch_size": BATCH_SIZE, "steps": 10**6, "device": "cpu"}
    return [
        *(f"model.name={folder / 'model'}", "output.loggers=[]"),
        *(f"{name}.{key}={value}" for name, own in (("data", data), ("train", train)) for key, value in own.items()),
    ]


def train(folder: Path, settings: list[str], steps: int) -> tuple[float, int, list[dict[str, float]]]:
    """Return the seconds until so many steps are done, the peak memory of all processes, and the steps' metrics."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    metrics, began, peak = folder / "run/metrics.jsonl", time.perf_counter(), 0
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "plait", "train", *settings, f"output.dir={folder / 'run'}"]
        process = psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=log)
    try:
        while not metrics.exists() or metrics.read_bytes().count(b"\n") < steps:
            if process.poll() is not None:
                raise SystemExit((folder / "log").read_text())
            with suppress(psutil.Error):
                peak = max(peak, sum(own.memory_info().rss for own in (process, *process.children(recursive=True))))
            time.sleep(0.05 if steps == 1 else 0.5)
        return time.perf_counter() - began, peak, list(map(json.loads, metrics.read_text().splitlines()[:steps]))
    finally:
        process.kill()
        process.wait()


def seconds_to_read(settings: list[str], batches: int) -> float:
    """Return the mean time that a batch takes where no process reads ahead, which bounds what it can cost a step."""
    from plait.data.streaming import ahead
    from plait.data.streaming.stream import StreamFeed
    from plait.distributed import job
    from plait.training.objectives.registry import ObjectiveFactory
    from plait.training.recipes import read_recipe
    from plait.training.streamed_inputs import StreamedInputs

    job.join("cpu")
    recipe, ahead.PATIENCE_SECONDS = read_recipe(None, settings), float("inf")
    inputs, reading = StreamedInputs(recipe), ObjectiveFactory(recipe).reading
    began = time.perf_counter()
    with closing(StreamFeed(inputs.stream(reading)[0], BATCH_SIZE, 0, "")) as feed:
        deque(islice(feed.batches(0), batches), maxlen=0)
    return (time.perf_counter() - began) / batches


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--starts", type=int, default=3, help="for each corpus; the median counts")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5, help="of an ordinary and a streamed run")
    options = parser.parse_args()
    # Not the system's temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(prefix=".streaming-", dir=".") as name:
        folder = Path(name).absolute()
        os.environ["PLAIT_CACHE"] = str(folder / "cache")
        write_chats(seed := folder / "seed.jsonl", SEED_MEGABYTES * 10**6)
        save_model(folder / "model", seed)

        # The same rows in the same order. These runs also fill the probe's cache, before the starts are timed.
        pair = [settings_for(folder, seed, streaming, shuffle=False) for streaming in (False, True)]
        run, costs = partial(train, folder, steps=WARMUP_STEPS + options.steps), []
        for _ in range(options.rounds):
            with ThreadPoolExecutor(2) as threads:
                runs = [lines[WARMUP_STEPS:] for _, _, lines in threads.map(run, pair)]
            ordinary, streamed = (fmean(line["seconds"] for line in lines) for lines in runs)
            costs.append(streamed / ordinary - 1)
            print(f"A step takes {1000 * ordinary:.1f} ms, and streamed {1000 * streamed:.1f}: {costs[-1]:+.1%}.")
        print(f"Streaming costs a step {median(costs):+.1%} (goal: under 5%).", flush=True)

        corpora = [write_corpus(folder / f"{size}.jsonl", seed, size) for size in options.megabytes]
        alone = seconds_to_read(settings_for(folder, corpora[-1], True, shuffle=True), 10 * options.steps)
        print(f"With no process reading ahead, a shuffled batch takes {1000 * alone:.2f} ms: {alone / ordinary:.1%}.")
        starts = [
            [train(folder, settings_for(folder, corpus, True, shuffle=True), 1)[:2] for corpus in corpora]
            for _ in range(options.starts)
        ]
        results = [tuple(map(median, zip(*own, strict=True))) for own in zip(*starts, strict=True)]
        for size, (seconds, peak) in zip(options.megabytes, results, strict=True):
            print(f"{size} MB: the first step ends after {seconds:.1f} s, in {peak / 2**20:.0f} MiB.")
        slower, larger = (last / first - 1 for first, last in zip(results[0], results[-1], strict=True))
        print(f"The largest takes {slower:+.1%} time (goal: within 20%) and {larger:+.1%} memory (goal: the same).")


if __name__ == "__main__":
    main()
