"""Whether plait's peak memory stays put at ten times the steps, and at ten times the rows of a step."""

import argparse

from benchmarks.contestants import LEAN, plait
from benchmarks.report import spread
from benchmarks.runner import run_once
from benchmarks.workloads import MODEL, ROW_LENGTH, full_rows, in_groups

# The least at which Adam's state exists in a backward pass, and each rank adds up two micro-batches.
STEPS, ROWS = 2, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="runs of each size (default: 2)")
    parser.add_argument("--length", type=int, default=ROW_LENGTH, help="tokens in a row, and in a micro-batch")
    options = parser.parse_args()
    if options.rounds < 1 or not 2 <= options.length <= ROW_LENGTH:
        parser.error(f"--rounds must be at least 1, and --length from 2 to {ROW_LENGTH}")
    contestant = plait((*LEAN, f"layout.micro_batch_tokens={options.length}"))
    peaks: dict[tuple[int, int], list[float]] = {(STEPS, ROWS): [], (10 * STEPS, ROWS): [], (STEPS, 10 * ROWS): []}
    for _ in range(options.rounds):
        for (count, size), own in peaks.items():
            steps = in_groups(full_rows(count * size, length=options.length), size)
            own.append(run_once(contestant, MODEL, steps, warm_up=1).peak_mib)
    print(f"flatness: ZeRO-3 with recompute, rows of {options.length} tokens")
    for (count, size), own in peaks.items():
        growth = sum(own) / sum(peaks[STEPS, ROWS]) - 1
        print(f"{count:>3} steps of {size:>2} rows: {spread(own)} MiB, {growth:+.1%}")


if __name__ == "__main__":
    main()
