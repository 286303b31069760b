"""Race plait against its peers: fp32, 8 rows a step, two CPU ranks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contestants import RACES, Contestant, line_up
from benchmarks.report import Run, read_run, table
from benchmarks.workloads import RANKS, ROWS_PER_STEP, Row, rows_from_file

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_once(contestant: Contestant, model: str, rows: list[Row], warm_up: int) -> Run:
    tokens_per_step = [
        sum(len(row["input_ids"]) for row in rows[start : start + ROWS_PER_STEP])
        for start in range(0, len(rows), ROWS_PER_STEP)
    ]
    with tempfile.TemporaryDirectory(prefix="plait-race-") as folder:
        rows_file, output = Path(folder, "rows.jsonl"), Path(folder, "output")
        rows_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(RANKS)]
        command = [contestant.python, *torchrun, *contestant.arguments(model, rows_file, output)]
        process = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(f"{process.stdout}{process.stderr}\n{contestant.name} failed")
        return read_run(output / "metrics.jsonl", tokens_per_step, warm_up)


def race(contestants: list[Contestant], model: str, rows: list[Row], rounds: int, warm_up: int) -> dict[str, list[Run]]:
    results: dict[str, list[Run]] = {contestant.name: [] for contestant in contestants}
    for number in range(1, rounds + 1):
        # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
        for contestant in contestants if number % 2 else reversed(contestants):
            if contestant.memory_only and number > 1:
                continue
            run = run_once(contestant, model, rows, warm_up)
            results[contestant.name].append(run)
            progress = f"{run.tokens_per_second:.0f} tokens/s, {run.peak_mib:.0f} MiB"
            print(f"  round {number}, {contestant.name}: {progress}", file=sys.stderr)
    return results


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="a Python with requirements.txt installed")
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--rounds", type=int, default=2, help="runs of each contestant (default: 2)")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a run (default: 4)")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps before them (default: 2)")
    parser.add_argument(
        "--instructions",
        type=Path,
        metavar="FILE.jsonl",
        help="real rows for the instructions race: prompt/completion, question/answer or inputs/targets",
    )
    options = parser.parse_args()
    if min(options.rounds, options.steps, options.warm_up) < 1:
        parser.error("--rounds, --steps and --warm-up must be at least 1")
    if options.instructions and not options.instructions.is_file():
        parser.error(f"--instructions: no such file: {options.instructions}")
    return options


def main() -> None:
    options = parse_options()
    steps = options.warm_up + options.steps
    # All rows are made first, so that a bad file fails before minutes of racing.
    workloads = {name: RACES[name].rows(steps * ROWS_PER_STEP) for name in options.races}
    if options.instructions:
        workloads["instructions"] = rows_from_file(options.instructions, steps * ROWS_PER_STEP)
    for name, rows in workloads.items():
        timed = rows[options.warm_up * ROWS_PER_STEP :]
        mean_length = sum(len(row["input_ids"]) for row in timed) / len(timed)
        print(f"{name}: {options.steps} timed steps, {mean_length:.0f} real tokens a row", flush=True)
        contestants = line_up(RACES[name], steps, options.peers_python)
        with tempfile.TemporaryDirectory(prefix="plait-race-") as folder:
            results = race(contestants, RACES[name].model(Path(folder)), rows, options.rounds, options.warm_up)
        print(table(results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
