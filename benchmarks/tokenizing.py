"""Time and memory of `plait prepare`, on files of chats that differ tenfold in size."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(file: Path, size: int) -> None:
    rng, words = random.Random(0), (Path(__file__).parents[1] / "docs/architecture.md").read_text().split()
    with file.open("w") as out:
        while size > 0:
            texts = (" ".join(rng.choices(words, k=rng.randint(20, 200))) for _ in range(4))
            turns = [{"role": role, "content": next(texts)} for role in ("user", "assistant") * 2]
            size -= out.write(json.dumps({"messages": turns}) + "\n")


def prepare(file: Path) -> tuple[float, int]:
    """The seconds, and the most resident memory that the command and its workers have together."""
    command = [sys.executable, "-m", "plait", "prepare", f"model.name={MODEL}", f"data.train={file}"]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=os.environ | {"PLAIT_CACHE": str(file.parent)}, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(own.memory_info().rss for own in (process, *process.children(recursive=True))))
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} has failed")
    return time.perf_counter() - began, peak


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokenizing", description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    for megabytes in parser.parse_args().megabytes:
        # Not the system's temporary folder, which may lie in memory.
        with tempfile.TemporaryDirectory(prefix=".tokenizing-", dir=".") as folder:
            write_chats(file := Path(folder, "chats.jsonl"), megabytes * 10**6)
            for kind in ("first", "cached"):
                seconds, peak = prepare(file)
                print(f"{megabytes} MB, {kind}: {seconds:.0f} s, {peak / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
