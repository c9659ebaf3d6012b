import csv
import gzip
import io
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from bayesppl.errors import BayespplError
from bayesppl.tabular import delimited, limits, parquet
from bayesppl.tabular.reader import read_rows

COLUMN_NAMES = ["sweater", "height"]
STATES = ["red", "dark blue"]
CANONICAL_CSV = "id,sweater,height\n007,red,1.5\n008,dark blue,\n009,,1.825\n"
DIALECTS = {
    "clean": CANONICAL_CSV,
    "semicolons and decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CANONICAL_CSV.replace("1.5", '"1,5"').replace("1.825", '"1,825"'),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "no final newline": CANONICAL_CSV.rstrip(),
    "empty rows": "\n" + CANONICAL_CSV.replace("\n", "\n\n,,\n  \n"),
    "title": 'Heights, by "sweater"\n\n' + CANONICAL_CSV,
    "title equal to a column name": "Sweater\n" + CANONICAL_CSV,
    "padded title": "Sweater,,\n,,\n" + CANONICAL_CSV,
    "sep line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "spaces": CANONICAL_CSV.replace(",", " , ").replace("dark blue ", '"dark blue"'),
    "letter case": CANONICAL_CSV.upper().replace("ID", "id"),
    "trailing delimiters": CANONICAL_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "comments": "# model\n#\n" + CANONICAL_CSV.replace("\n", "\n# step, size\n"),
}


@pytest.fixture(params=["csv module", "Arrow", "small blocks"])
def read_csv(request, tmp_path, monkeypatch):
    if request.param != "csv module":
        monkeypatch.setattr(delimited, "_ARROW_COST_THRESHOLD", 0)
    if request.param == "small blocks":
        monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 8)
        monkeypatch.setattr(delimited, "_HEAD_CHARACTERS", 30)

    def read_text(text, names=COLUMN_NAMES, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return read_rows(tmp_path / "t.csv", names, **options)

    return read_text


def assert_canonical_rows(rows):
    assert rows.decode_levels(rows.column_names[0])[0] == ("007", "008", "009")
    assert_array_equal(rows.decode_states("sweater", STATES), [0, 1, -1])
    assert_array_equal(rows.decode_numbers("height"), [1.5, nan, 1.825])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_parse_without_warnings(read_csv, dialect, caplog):
    assert_canonical_rows(read_csv(DIALECTS[dialect]))
    assert not caplog.records


def test_row_names_without_heading_are_a_column(read_csv):
    rows = read_csv('"sweater";"height"\n"1";"red";1,5\n"2";"dark blue";\n"3";;1,825\n')
    assert (rows.header.names, rows.header.unmatched_indices) == (("", "sweater", "height"), (0,))
    assert rows.decode_states("sweater", STATES).tolist() == [0, 1, -1]
    with pytest.raises(BayespplError, match="has 3 cells, but the header has 2"):
        read_csv('"sweater","height"\n"red",1,5\n"red",1,25\n')


def test_error_reports_physical_line_number(read_csv):
    rows = read_csv('Title\nnote,sweater\n"two\nlines",red\n\n,\nx,red\ny,rde\n')
    with pytest.raises(BayespplError, match=r"t\.csv:8, column sweater: sweater has no state 'rde'"):
        rows.decode_states("sweater", STATES)


def test_positions_count_blank_lines(read_csv):
    assert list(read_csv("id,sweater\r\n1,red\r\n\r\n\n2,red\n\n3,red").positions) == [2, 5, 7]


def test_single_column_with_decimal_commas(read_csv):
    assert_array_equal(read_csv("height\n1,5\n2\n2,25\n").decode_numbers("height"), [1.5, 2, 2.25])


def test_keep_empty_preserves_blank_rows(read_csv):
    assert_array_equal(
        read_csv("sweater\nred\n\nred\n\n", keep_empty=True).decode_states("sweater", STATES), [0, -1, 0, -1]
    )
    assert len(read_csv("sweater,height\nred,1\n\n,\nred,2\n,\n", keep_empty=True)) == 4
    assert len(read_csv("sweater\nred\n\nred\n\n")) == 2


def test_header_detection_ignores_names_in_data_cells(read_csv):
    assert len(read_csv("id,weather\n1,sun\n2,rain\n", ["weather", "rain"])) == 2
    assert len(read_csv(",weather\n1,sun\n2,rain\n", ["weather", "rain"])) == 2
    assert len(read_csv("id,2\n0,1\n1,0\n", ["0", "1", "2"])) == 2


def test_header_only_file_has_zero_rows(read_csv):
    rows = read_csv("sweater,height\n")
    assert (rows.column_names, len(rows.decode_states("sweater", STATES)), len(rows.decode_numbers("height"))) == (
        tuple(COLUMN_NAMES),
        0,
        0,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("sweater,hight\nred,1\n", r"nothing reads the column 'hight' \(did you mean 'height'\?\)"),
        ("sweter,hight\nred,1\n", r"t\.csv:1: no column has a name .*'sweter' \(did you mean 'sweater'\?\)"),
        ("sweater,Sweater \nred,red\n", "columns 1 .*, 2 .* all match the name sweater"),
        ("sweater,height\nred,1,5\n", r"t\.csv:2: has 3 cells, but the header has 2"),
        ('sweater,note\nred,"open\nred,b\n', r"t\.csv:2: a quote is opened and never closed"),
        ('sweater,note\nred,a\nred,"open', r"t\.csv:3: a quote is opened and never closed"),
        ("who,height\na,1\nb,2\nTotal,3\n", r"t\.csv:4: 'Total' marks a row of totals"),
        ("sweater;height\nred;1.200\n", "may mean 1.2 or 1200"),
    ],
)
def test_invalid_file_error_states_cause(read_csv, text, message):
    with pytest.raises(BayespplError, match=message):
        read_csv(text).decode_numbers("height")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("sweater,height2\nred,1\n", "columns not used: 'height2' (did you mean 'height'?)"),
        ("sweater,cm\nred,1\n", "columns not used: 'cm'"),
        ("sweater,height\nred,1\nred\n", "t.csv:3: has fewer cells than the header"),
        ("colour,size\nred,1\nsweater,height\n", "t.csv:3: taken as the header"),
    ],
)
def test_ignored_content_logs_warning(read_csv, text, warning, caplog):
    read_csv(text)
    assert warning in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_encoding_is_rejected(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes("sweater\ncafé\n".encode(encoding))
    with pytest.raises(BayespplError, match="is not UTF-8 text; save the table as CSV UTF-8"):
        read_rows(tmp_path / "t.csv", COLUMN_NAMES)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(*[st.text('a,;"\n\r é', max_size=4)] * 2), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([2, 9, 1000]),
)
def test_csv_module_output_round_trip(tmp_path_factory, records, delimiter, block_size):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([COLUMN_NAMES, *records])
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_ARROW_COST_THRESHOLD", 0)
        patch.setattr(delimited, "BLOCK_CHARACTERS", block_size)
        patch.setattr(delimited, "_HEAD_CHARACTERS", 2)
        rows = read_rows(path, COLUMN_NAMES, keep_empty=True)
    assert [
        (rows.get_cell_text(row, "sweater"), rows.get_cell_text(row, "height")) for row in range(len(rows))
    ] == records


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.tsv", "t.csv.gz"])
def test_reads_files_written_by_pandas(tmp_path, name, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_BATCH_ROWS", 2)
    frame, path = pd.read_csv(io.StringIO(CANONICAL_CSV), dtype={"id": str}), tmp_path / name
    if name.endswith(".parquet"):
        frame.to_parquet(path, row_group_size=2)
    elif name.endswith(".xlsx"):
        frame.to_excel(path, index=False, startrow=2, startcol=1)
    else:
        frame.to_csv(path, index=False, sep="\t" if name.endswith(".tsv") else ",")
    assert_canonical_rows(read_rows(path, COLUMN_NAMES))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz", "absent.csv", "."])
def test_unreadable_or_mislabeled_file_is_rejected(tmp_path, name):
    if name.startswith("t."):
        (tmp_path / name).write_text(CANONICAL_CSV)
    with pytest.raises(BayespplError, match="cannot be read"):
        read_rows(tmp_path / name, COLUMN_NAMES)


@pytest.mark.parametrize(("source", "message"), [({"a": 1}, "not a dict"), ([{}, "red"], r"data\[1\]: a row gives")])
def test_invalid_source_type_is_rejected(source, message):
    with pytest.raises(BayespplError, match=message):
        read_rows(source, COLUMN_NAMES, origin="data")


def test_parquet_invalid_utf8_is_rejected(tmp_path):
    path = tmp_path / "t.parquet"
    pd.DataFrame({"sweater": ["red"]}).to_parquet(path, compression=None)
    path.write_bytes(path.read_bytes().replace(b"red", b"r\xffd"))
    with pytest.raises(BayespplError, match="cannot be read as Parquet"):
        read_rows(path, COLUMN_NAMES)


def test_line_length_limit(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 20)
    with pytest.raises(BayespplError, match="has a line longer than the limit of 16 MB"):
        read_rows(tmp_path / "t.csv.gz", COLUMN_NAMES)


def test_cell_count_limit(read_csv, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 8)
    with pytest.raises(BayespplError, match="more than the limit of 8 cells"):
        read_csv(CANONICAL_CSV)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
def test_uncompressed_size_limit(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"sweater": [f"{index:01000}" for index in range(1100)]})
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(tmp_path / name)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(BayespplError, match="is larger than the limit of 1 MB"):
        read_rows(tmp_path / name, COLUMN_NAMES)


def test_small_table_imports_neither_pandas_nor_arrow(tmp_path):
    (tmp_path / "t.csv").write_text(CANONICAL_CSV)
    script = (
        "import sys; from bayesppl.tabular.reader import read_rows\n"
        "for source in sys.argv[1], [{'height': '2'}]: read_rows(source, ['height']).decode_numbers('height')\n"
        "print({'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "t.csv"], text=True) == "set()\n"
