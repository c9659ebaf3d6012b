import zipfile

import openpyxl
import pytest
from numpy.testing import assert_array_equal

from bayesppl.errors import BayespplError
from bayesppl.tabular import limits
from bayesppl.tabular.reader import read_rows

TABLE = [["Measurements"], [], ["Site ", "y"], ["north", 1.234], [], ["south", "2,5"]]


@pytest.fixture
def workbook():
    workbook = openpyxl.Workbook()
    workbook.active.title = "Results"
    for row in TABLE:
        workbook.active.append(row)
    return workbook


@pytest.fixture
def save_and_read(workbook, tmp_path):
    def read_saved_workbook():
        workbook.save(tmp_path / "t.xlsx")
        return read_rows(tmp_path / "t.xlsx", ["site", "y"])

    return read_saved_workbook


def test_header_detection_skips_title_and_other_sheets(workbook, save_and_read):
    workbook.create_sheet("Notes", 0).append(["Read me first"])
    workbook.create_sheet("Blank")
    rows = save_and_read()
    assert_array_equal(rows.decode_numbers("y"), [1.234, 2.5])
    assert rows.format_location(1, "y").endswith("t.xlsx, sheet Results, row 6, column y")


def test_multiple_visible_matching_sheets_are_rejected(workbook, save_and_read):
    duplicate_sheet = workbook.copy_worksheet(workbook.active)
    with pytest.raises(BayespplError, match="the sheets 'Results', 'Results Copy' all have a matching header"):
        save_and_read()
    duplicate_sheet.sheet_state = "hidden"
    assert len(save_and_read()) == 2


@pytest.mark.parametrize("cell", ["#DIV/0!", "=B4*2"])
@pytest.mark.parametrize("row", [4, 9])
def test_error_values_and_unevaluated_formulas_are_rejected(workbook, save_and_read, cell, row):
    workbook.active[f"B{row}"] = cell
    with pytest.raises(BayespplError, match=f"row {row}, column y: '{cell[:3]}.*' is not a number"):
        save_and_read().decode_numbers("y")


def test_merged_cell_fills_spanned_rows(workbook, save_and_read):
    workbook.active.merge_cells("A4:A5")
    workbook.active["B5"] = 3
    assert_array_equal(save_and_read().decode_levels("site")[1], [0, 0, 1])


@pytest.mark.parametrize("cell_references", [["XFD1048576"], ["XFD1", "A9999"], ["ZZ1", "A99999"]])
def test_sheet_extent_limit(workbook, save_and_read, cell_references):
    for cell_reference in cell_references:
        workbook.active[cell_reference] = 1
    with pytest.raises(BayespplError, match="spans more than the limit"):
        save_and_read()


def test_uncompressed_size_limit(save_and_read, tmp_path, monkeypatch):
    save_and_read()
    with zipfile.ZipFile(tmp_path / "t.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", bytes(2**21))
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(BayespplError, match="is larger than the limit of 1 MB"):
        read_rows(tmp_path / "t.xlsx", ["y"])
