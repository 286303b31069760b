"""Race plait against its peers, in fp32 on two CPU ranks."""

import argparse
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants import PLAIT, RACES, Race, line_up
from benchmarks.report import spread, table
from benchmarks.runner import Run, run_once
from benchmarks.utilisation import best_product_rate, model_flops
from benchmarks.workloads import Row, in_groups, rows_from_file


def hold(race: Race, model: str, steps: list[list[Row]], options: argparse.Namespace) -> str:
    known = race.peers | race.reserves
    peers = {name: settings for name, settings in known.items() if name in (options.peers or race.peers)}
    if known and not peers:
        return f"None of --peers takes part. This race has {'; '.join(known)}."
    contestants, failures = line_up(replace(race, peers=peers), options.peers_python), []
    results: dict[str, list[Run]] = {contestant.name: [] for contestant in contestants}
    rates = [best_product_rate()]
    for number in range(1, race.rounds + 1):
        # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
        for contestant in contestants if number % 2 else reversed(contestants):
            try:
                run = run_once(contestant, model, steps, race.warm_up)
            except SystemExit as failure:
                if contestant.name.startswith(PLAIT) or len(failures) + 1 == len(peers):
                    raise
                print(failure, file=sys.stderr, flush=True)
                failures.append(f"warning: {contestant.name} has failed, and is left out: {first_error(str(failure))}")
                del results[contestant.name]
                continue
            results[contestant.name].append(run)
            progress = f"{run.tokens_per_second:.0f} tokens/s, {run.peak_mib:.0f} MiB"
            print(f"  round {number}, {contestant.name}: {progress}", file=sys.stderr, flush=True)
        rates.append(best_product_rate())
        out = ranked_peers(results, race.is_for_memory)[options.finalists :]
        contestants = [each for each in contestants if each.name in results and each.name not in out]
    flops = model_flops(model, [row for step in steps[race.warm_up :] for row in step], race.is_lora)
    best = f"fp32 products reach {spread([rate / 1e9 for rate in rates])} GFLOP/s; utilisation is of the highest"
    return "\n".join([table(results, flops, max(rates), race.tolerance), *failures, best])


def first_error(log: str) -> str:
    """torchrun's own error follows those of the ranks."""
    found = re.search(r"\b\w*(Error|Exception): .*", log)
    return found[0] if found else log.splitlines()[-1]


def ranked_peers(results: dict[str, list[Run]], by_memory: bool) -> list[str]:
    firsts = {name: runs[0] for name, runs in results.items() if not name.startswith(PLAIT)}
    return sorted(firsts, key=lambda name: firsts[name].peak_mib if by_memory else sum(firsts[name].seconds))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="a Python with requirements.txt installed")
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--peers", nargs="+", metavar="NAME", help="only these, such as Trainer ZeRO-1 FSDP2")
    parser.add_argument("--rounds", type=int, help="runs of plait and of the finalists (default: 3, or 1 on long rows)")
    parser.add_argument("--finalists", type=int, default=2, help="peers that go on after one round (default: 2)")
    parser.add_argument("--steps", type=int, help="timed steps in a run (default: 5, or 2 on long rows)")
    parser.add_argument("--warm-up", type=int, help="untimed steps before them (default: 2, or 1 on long rows)")
    parser.add_argument(
        "--instructions",
        type=Path,
        metavar="FILE",
        help="real rows for the instructions, lora and hybrid races, as JSON Lines or a JSON list: prompt/completion, "
        "question/answer, inputs/targets or Alpaca's instruction/input/output",
    )
    options = parser.parse_args()
    counts = options.rounds, options.finalists, options.steps, options.warm_up
    if any(count is not None and count < 1 for count in counts):
        parser.error("--rounds, --finalists, --steps and --warm-up must be at least 1")
    if options.instructions and not options.instructions.is_file():
        parser.error(f"--instructions: no such file: {options.instructions}")
    return options


def main() -> None:
    options = parse_options()
    given = {key: value for key in ("rounds", "warm_up", "steps") if (value := getattr(options, key))}
    races, workloads = {name: replace(RACES[name], **given) for name in options.races}, {}
    # All rows are made first, so that a bad file fails before minutes of racing.
    for name, race in races.items():
        count = (race.warm_up + race.steps) * race.rows_per_step
        if options.instructions and race.tokenizer:
            workloads[name] = rows_from_file(options.instructions, count, race.tokenizer)
        else:
            workloads[name] = race.rows(count)
    for name, rows in workloads.items():
        race = races[name]
        timed = rows[race.warm_up * race.rows_per_step :]
        length = sum(len(row["input_ids"]) for row in timed) / len(timed)
        print(f"{name}: {race.steps} timed steps of {race.rows_per_step} rows, {length:.0f} tokens a row", flush=True)
        with tempfile.TemporaryDirectory(prefix="plait-race-") as folder:
            steps = in_groups(rows, race.rows_per_step)
            print(hold(race, race.model(Path(folder)), steps, options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
