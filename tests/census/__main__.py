"""Check model types, and write docs/model-types.md once all are checked. Results and tracebacks go to build/census.

It fails if a cell is wrong, or crashes where it should be refused.
"""

import argparse
import shutil
import sys

from tests.census.cells import COLUMNS, RESULTS, load_row
from tests.census.configs import GROUPS, TYPES
from tests.census.page import summary, write_page
from tests.census.runner import check_types


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help=f"types, or the groups {' and '.join(GROUPS)}; by default all")
    parser.add_argument("--only", choices=COLUMNS, action="append", help="some of the columns")
    parser.add_argument("--resume", action="store_true", help="keep earlier results, but those of the named types")
    parser.add_argument("--jobs", type=int, default=2, help="types at a time")
    arguments = parser.parse_args()
    named = [name for given in arguments.types for name in GROUPS.get(given, [given])]
    if unknown := sorted({*named} - {*TYPES}):
        parser.error(f"these are no causal or image-text types: {', '.join(unknown)}")
    columns = [column for column in COLUMNS if column in (arguments.only or COLUMNS)]
    if not (named or arguments.resume or arguments.only):
        shutil.rmtree(RESULTS, ignore_errors=True)
    missing = [name for name in TYPES if not load_row(name).keys() >= {*columns}]
    check_types(dict.fromkeys(named + missing) if arguments.resume else named or TYPES, columns, arguments.jobs)
    rows = {name: load_row(name) for name in (TYPES if arguments.resume or not named else named)}
    for group, names in GROUPS.items():
        if own := {name: rows[name] for name in names if name in rows}:
            print(f"\n{len(own)} {group} types", *summary(own), sep="\n")
    if len(rows) == len(TYPES) and not arguments.only:
        write_page(rows)
    sys.exit(any(cell.verdict.isupper() for row in rows.values() for cell in row.values()))


if __name__ == "__main__":
    main()
