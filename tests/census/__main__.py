"""Check model types, keep the results in tests/census/results.jsonl, and write docs/model-types.md from those.

It fails if a cell is wrong, or crashes where it should be refused. Tracebacks go to build/census.
"""

import argparse
import sys

from tests.census.cells import COLUMNS, load_rows, save_rows
from tests.census.configs import GROUPS, TYPES, is_mixture
from tests.census.page import PAGE, format_page, summary
from tests.census.runner import check_types

MIXTURES = "mixtures"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help=f"types, or {', '.join(GROUPS)} or {MIXTURES}; by default all")
    parser.add_argument("--only", choices=COLUMNS, action="append", help="some of the columns")
    parser.add_argument("--resume", action="store_true", help="check the cells that have no result, and named types")
    parser.add_argument("--jobs", type=int, default=2, help="types at a time")
    arguments = parser.parse_args()
    groups = GROUPS | ({MIXTURES: [*filter(is_mixture, TYPES)]} if MIXTURES in arguments.types else {})
    named = [name for given in arguments.types for name in groups.get(given, [given])]
    if unknown := sorted({*named} - {*TYPES}):
        parser.error(f"these are no causal or image-text types: {', '.join(unknown)}")
    columns = [column for column in COLUMNS if column in (arguments.only or COLUMNS)]
    again = named if named or arguments.resume else TYPES
    chosen = dict.fromkeys(again + TYPES if arguments.resume else again)

    stored = load_rows()
    rows = {name: stored.get(name, {}) for name in TYPES}
    for name in again:  # so that --resume can finish a run that is interrupted
        rows[name] = {column: cell for column, cell in rows[name].items() if column not in columns}
    missing = {name: own for name in chosen if (own := [column for column in columns if column not in rows[name]])}
    for name, row in check_types(missing, arguments.jobs):
        rows[name] |= row
        save_rows(rows)

    checked = {name: {column: rows[name][column] for column in columns} for name in chosen}
    for group, names in GROUPS.items():
        if own := {name: checked[name] for name in names if name in checked}:
            print(f"\n{len(own)} {group} types", *summary(own), sep="\n")
    if all(len(row) == len(COLUMNS) for row in rows.values()):
        PAGE.write_text(format_page(rows))
    else:
        print(f"\nSome cells have no result, so {PAGE.name} isn't written. --resume checks those.")
    sys.exit(any(cell.verdict.isupper() for row in checked.values() for cell in row.values()))


if __name__ == "__main__":
    main()
