"""Reader for Excel workbooks. It selects the visible sheet whose header matches the most expected names."""

import re
import zipfile
from typing import BinaryIO

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.tabular.header import HeaderMatcher, warn_about_skipped_rows
from bayesppl.tabular.limits import check_byte_count
from bayesppl.tabular.row_batch import RowBatch

MAX_SHEET_CELLS = 50_000_000

# Cell values, indexed by [row][column].
type SheetCells = list[list]

_NONEMPTY_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Za-z]{1,7})([0-9]{1,10})["'][^<>/]*>""")
# These match a cell reference outside A1:Z999999 and outside A1:ZZ9999. A sheet within either range is below
# MAX_SHEET_CELLS, so its cell references need not be enumerated.
_OUT_OF_RANGE_PATTERNS = (
    re.compile(rb"r=(?<!:r=).[A-Za-z](?:[A-Za-z]|[0-9]{7})"),
    re.compile(rb"r=(?<!:r=).[A-Za-z]{1,2}(?:[0-9]{5}|(?<=[A-Za-z]{2})[A-Za-z])"),
)
_CELL_START = rb'<c r="([A-Z]{1,7})([0-9]{1,10})"'
_ERROR_CELL_PATTERN = re.compile(_CELL_START + rb'[^<>]* t="e"[^<>]*>(?:<f[^<>]*>[^<]*(?:</f>)?)?<v>([^<]*)')
_UNEVALUATED_FORMULA_PATTERN = re.compile(
    _CELL_START + rb'(?![^<>]* t="str")[^<>]*><f[^<>]*>([^<]*)(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(stream: BinaryIO, origin: str, header_matcher: HeaderMatcher) -> RowBatch:
    """Read the table of an `.xlsx` or `.xlsm` file."""
    from xml.etree.ElementTree import ParseError

    from python_calamine import CalamineError

    try:
        sheets = _read_visible_sheets(stream, origin)
    except (CalamineError, zipfile.BadZipFile, ParseError, KeyError, RuntimeError) as error:
        remedy = "save it as .xlsx, without a password, or as CSV UTF-8"
        raise BayespplError(f"{origin}: cannot be read as a workbook ({error}); {remedy}") from None
    sheet_name, header_index = _find_header(sheets, origin, header_matcher)
    cells = sheets[sheet_name]
    origin = origin if len(sheets) == 1 else f"{origin}, sheet {sheet_name}"
    columns = [column for column in zip(*cells[header_index:], strict=True) if column.count("") < len(column)]
    header_location = f"{origin}, row {header_index + 1}"
    header = header_matcher.match_header([column[0] for column in columns], header_location)
    warn_about_skipped_rows(cells[:header_index], header, header_location)
    return RowBatch(
        origin,
        header,
        columns=tuple(list(column[1:]) for column in columns),
        positions=range(header_index + 2, len(cells) + 1),
        location_template="{origin}, row {position}",
        decimal_mark="",  # The file does not record the locale of numbers stored as text.
    )


def _find_header(sheets: dict[str, SheetCells], origin: str, header_matcher: HeaderMatcher) -> tuple[str, int]:
    """Return the name of the sheet with the most matching columns, and the index of its header row."""
    header_rows = {name: header_matcher.find_header_row(cells) for name, cells in sheets.items() if cells}
    if not header_rows:
        raise BayespplError(f"{origin}: is empty; it needs a header with the names of its columns")
    max_match_count = max(row.score.match_count for row in header_rows.values())
    best_sheets = [name for name, row in header_rows.items() if row.score.match_count == max_match_count]
    if max_match_count and len(best_sheets) > 1:
        problem = f"the sheets {format_name_list(map(repr, best_sheets))} all have a matching header"
        raise BayespplError(f"{origin}: {problem}; save the intended sheet as a separate file")
    return best_sheets[0], header_rows[best_sheets[0]].row_index


def _read_visible_sheets(stream: BinaryIO, origin: str) -> dict[str, SheetCells]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    archive = zipfile.ZipFile(stream)
    check_byte_count(sum(member.file_size for member in archive.infolist()), origin)
    sheet_paths = _read_sheet_paths(archive)
    stream.seek(0)
    workbook = CalamineWorkbook.from_filelike(stream)
    sheets = {}
    for metadata in workbook.sheets_metadata:
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
            sheet_xml = archive.read(sheet_paths[metadata.name])
            _check_sheet_extent(sheet_xml, f"{origin}, sheet {metadata.name}")
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            sheets[metadata.name] = cells = sheet.to_python(skip_empty_area=False)
            _restore_error_cells(sheet_xml, cells)
            _fill_merged_cells(sheet.merged_cell_ranges or [], cells)
    return sheets


def _read_sheet_paths(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map each sheet name to the path of its XML file in the archive."""
    from xml.etree.ElementTree import fromstring

    targets = {
        relationship.get("Id"): relationship.get("Target", "").lstrip("/").removeprefix("xl/")
        for relationship in fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    }
    return {
        sheet.get("name", ""): f"xl/{targets[value]}"
        for sheet in fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id")
    }


def _parse_column_index(letters: bytes) -> int:
    """Convert a column reference to a zero-based index: `A` is 0 and `AA` is 26."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters.upper()[::-1])) - 1


def _check_sheet_extent(sheet_xml: bytes, location: str) -> None:
    """Limit the bounding box of the cells. Calamine allocates all of it, and aborts the process if that fails."""
    if not all(pattern.search(sheet_xml) for pattern in _OUT_OF_RANGE_PATTERNS):
        return
    columns, rows = set(), set()
    for cell_match in _NONEMPTY_CELL_PATTERN.finditer(sheet_xml):
        columns.add(cell_match[1])
        rows.add(cell_match[2])
    if columns and (max(map(_parse_column_index, columns)) + 1) * max(map(int, rows)) > MAX_SHEET_CELLS:
        remedy = "clear any cell far from the table, or save the table as CSV or Parquet"
        raise BayespplError(f"{location}: spans more than the limit of {MAX_SHEET_CELLS:,} cells; {remedy}")


def _restore_error_cells(sheet_xml: bytes, cells: SheetCells) -> None:
    """Insert the text of error values (`#DIV/0!`) and unevaluated formulas, which Calamine returns as empty cells."""
    error_cells = _ERROR_CELL_PATTERN.findall(sheet_xml) if b' t="e"' in sheet_xml else []
    if b"<f" in sheet_xml:
        formulas = _UNEVALUATED_FORMULA_PATTERN.findall(sheet_xml)
        error_cells += [(letters, row, b"=" + formula) for letters, row, formula in formulas]
    if not error_cells:
        return
    text_by_coordinates = {(int(row) - 1, _parse_column_index(letters)): text for letters, row, text in error_cells}
    column_count = max(len(cells[0]) if cells else 0, *(column + 1 for _, column in text_by_coordinates))
    cells.extend([] for _ in range(len(cells), max(text_by_coordinates)[0] + 1))
    for row_cells in cells:
        row_cells.extend([""] * (column_count - len(row_cells)))
    for (row, column), text in text_by_coordinates.items():
        cells[row][column] = text.decode(errors="replace")


def _fill_merged_cells(merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]], cells: SheetCells) -> None:
    """Copy the value of a vertically merged cell to each row that it spans."""
    for (top, left), (bottom, _) in merged_ranges:
        for row_cells in cells[top + 1 : bottom + 1]:
            if left < len(row_cells):
                row_cells[left] = cells[top][left]
