"""The census is built from the check's own parts, and has to follow them."""

import pytest

from tests.census.cells import COLUMNS, CONTEXT, EXPERT, IMAGES, load_rows
from tests.census.page import PAGE, format_rows
from tests.census.runner import row_of


@pytest.mark.slow
def test_a_wrapper_is_right_in_every_column_of_text():
    row = row_of("paligemma", COLUMNS)
    expected = dict.fromkeys(COLUMNS, "right") | {EXPERT: "-", IMAGES: "refused"}
    assert {column: cell.verdict for column, cell in row.items()} == expected
    assert row["tensor 2"].split == 100
    assert str(row[CONTEXT]) == "right, sharded"
    assert 0 < row["bf16"].worst_error < 1


@pytest.mark.slow
def test_under_expert_parallel_a_mixture_is_right_or_refused_by_name_and_a_dense_type_has_a_dash():
    spread, refused, dense = (row_of(name, [EXPERT])[EXPERT] for name in ("mixtral", "jetmoe", "llama"))
    assert (spread.verdict, spread.split) == ("right", 99)
    assert refused.verdict == "refused"
    assert "jetmoe" in refused.note
    assert str(dense) == "-"


@pytest.mark.slow
def test_a_tower_with_a_complex_rotary_table_is_right_with_images():
    cell = row_of("llama4", [IMAGES])[IMAGES]
    assert (cell.verdict, cell.note) == ("right", "")


def test_the_page_has_the_stored_results():
    rows = load_rows()
    assert format_rows(rows) == PAGE.read_text().splitlines()[-len(rows) :]
