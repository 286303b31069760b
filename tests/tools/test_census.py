"""The census is built from the check's own parts, and has to follow them."""

import pytest

from tests.census.cells import COLUMNS
from tests.census.runner import row_of


@pytest.mark.slow
def test_a_wrapper_is_right_in_every_column():
    row = row_of("paligemma", COLUMNS)
    assert {column: cell.verdict for column, cell in row.items()} == dict.fromkeys(COLUMNS, "right")
    assert row["tensor 2"].split == 100
    assert 0 < row["bf16"].worst_error < 1
