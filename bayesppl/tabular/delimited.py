"""Streaming reader for CSV and TSV files, with delimiter and header detection."""

import csv
import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError
from bayesppl.tabular.columns import Column
from bayesppl.tabular.header import MAX_TITLE_ROWS, HeaderMatcher, warn_about_skipped_rows
from bayesppl.tabular.row_batch import RowBatch, RowPositions

BLOCK_CHARACTERS = 8 * 2**20
MAX_LINE_LENGTH = 16 * 2**20

_DELIMITERS = ",\t;|"
# Comments are recognized only if the file starts with one, as CmdStan output does. `#12` may be an id.
_COMMENT_PREFIXES = ("# ", "#\n", "#\r")
_HEAD_CHARACTERS = 2**16
# Estimated parsing cost, in characters, above which importing Arrow is faster than using the csv module.
_ARROW_COST_THRESHOLD = 2**18
_COST_PER_LINE = 8

logger = logging.getLogger("bayesppl")


@dataclass
class DelimitedReader:
    """Reads delimited text in blocks of complete lines.

    Arrow parses large blocks with one complete record per line. The csv module parses all other blocks.
    """

    stream: TextIO
    origin: str
    header_matcher: HeaderMatcher
    line: int = 0
    delimiter: str = ","
    skip_initial_space: bool = False
    has_comments: bool = False
    first_short_line: int | None = None

    def iter_batches(self, keep_trailing_blank_lines: bool) -> Iterator[RowBatch]:
        """Yield at least one batch, so that a file without data rows still provides its header."""
        block = self._consume_header(self._read_block(_HEAD_CHARACTERS))
        block += self._read_block(BLOCK_CHARACTERS)
        while True:
            is_last = not (lookahead := self._read_block(1))
            if is_last and not keep_trailing_blank_lines:
                block = block.rstrip("\r\n")
            batch, lookahead = self._parse_block(block, lookahead)
            yield batch
            if is_last:
                break
            block = lookahead + self._read_block(BLOCK_CHARACTERS)
        if self.first_short_line is not None:
            logger.warning(
                "%s:%d: has fewer cells than the header; in such rows the last columns are read as empty",
                self.origin,
                self.first_short_line,
            )

    def _read_block(self, character_count: int) -> str:
        """Read `character_count` characters, extended to the end of the line."""
        return self.stream.read(character_count - 1) + self._read_line()

    def _read_line(self) -> str:
        line = self.stream.readline(MAX_LINE_LENGTH)
        if len(line) == MAX_LINE_LENGTH:
            raise BayespplError(f"{self.origin}: has a line longer than the limit of {MAX_LINE_LENGTH >> 20} MB")
        return line

    def _consume_header(self, block: str) -> str:
        """Detect the delimiter and the header row, and return the part of `block` after the header."""
        if not block.strip():
            raise BayespplError(f"{self.origin}: is empty; it needs a header with the names of its columns")
        if "\0" in block:
            raise BayespplError(f"{self.origin}: is not UTF-8 text; save the table as CSV UTF-8")
        head_lines = list(islice(io.StringIO(block, newline=""), 4 * MAX_TITLE_ROWS))
        counts = {delimiter: "".join(head_lines).count(delimiter) for delimiter in _DELIMITERS}
        # Delimiters that do not occur all give the same records, so only the first is tried.
        redundant_delimiters = [delimiter for delimiter in _DELIMITERS if not counts[delimiter]][1:]
        trials = {
            delimiter: _parse_leading_records(head_lines, delimiter)
            for delimiter in _DELIMITERS
            if delimiter not in redundant_delimiters
        }
        header_rows = {
            delimiter: self.header_matcher.find_header_row(records) for delimiter, (records, _) in trials.items()
        }
        # A tie implies a single column, which may contain decimal commas: prefer the least frequent delimiter.
        self.delimiter = max(header_rows, key=lambda delimiter: (header_rows[delimiter].score, -counts[delimiter]))
        records, end_lines = trials[self.delimiter]
        header_index = header_rows[self.delimiter].row_index
        if not records:
            raise BayespplError(f"{self.origin}:1: has a cell longer than the limit; check for an unclosed quote")
        self.line = end_lines[header_index]
        self.has_comments = header_index > 0 and block.startswith(_COMMENT_PREFIXES)
        self.skip_initial_space = f"{self.delimiter} " in head_lines[self.line - 1]
        location = f"{self.origin}:{self.line}"
        headings = records[header_index]
        row_lines = [head_lines[start] for start in end_lines[header_index:-1]]
        if _has_row_names(headings, head_lines[self.line - 1], records[header_index + 1 :], row_lines):
            headings = ["", *headings]
        self.header = self.header_matcher.match_header(headings, location)
        warn_about_skipped_rows(records[:header_index], self.header, location)
        return block[sum(map(len, head_lines[: self.line])) :]

    def _parse_block(self, block: str, lookahead: str) -> tuple[RowBatch, str]:
        """Return the rows of `block`, and the next line `lookahead` unless a multiline cell consumed it."""
        cost = len(block) + _COST_PER_LINE * block.count("\n", 0, _ARROW_COST_THRESHOLD)
        if cost > _ARROW_COST_THRESHOLD and not self.skip_initial_space:
            batch = self._parse_with_arrow(block)
            if batch is not None:
                return batch, lookahead
        unread_lines = iter([lookahead])
        batch = self._parse_with_csv_module(block, chain(unread_lines, iter(self._read_line, "")))
        return batch, "".join(unread_lines)

    def _parse_with_arrow(self, block: str) -> RowBatch | None:
        """Return None unless every nonblank line is one record of the header's width."""
        import pyarrow as pa
        import pyarrow.csv as arrow_csv

        content = block.encode()
        if (b'"' in content and content.count(b'"') % 2) or (self.has_comments and b"#" in content):
            return None
        names = [str(index) for index in range(len(self.header.names))]
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(content),
                arrow_csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
                arrow_csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=len(names) > 1),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        newline_count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        line_count = newline_count + (not content.endswith(b"\n"))
        first_line = self.line + 1
        positions: RowPositions = range(first_line, first_line + line_count)
        if table.num_rows != line_count:
            positions = first_line + _find_nonblank_lines(content)
        if table.num_rows != len(positions):
            return None
        self.line += line_count
        return self._build_batch([column.combine_chunks() for column in table.columns], positions)

    def _parse_with_csv_module(self, block: str, continuation_lines: Iterator[str]) -> RowBatch:
        def raise_unclosed_quote() -> str:
            # The csv module reads past the last line only inside a quoted cell.
            raise BayespplError(f"{self.origin}:{line}: a quote is opened and never closed")

        lines = io.StringIO(block, newline="").readlines()
        reader = csv.reader(
            chain(lines, continuation_lines, iter(raise_unclosed_quote, "")),
            delimiter=self.delimiter,
            skipinitialspace=self.skip_initial_space,
        )
        column_count = len(self.header.names)
        records, positions = [], []
        while reader.line_num < len(lines):
            line = self.line + reader.line_num + 1
            if self.has_comments and lines[reader.line_num].startswith(_COMMENT_PREFIXES):
                lines[reader.line_num] = "\n"
                next(reader)
                continue
            try:
                record = next(reader)
            except csv.Error:
                problem = f"has a cell longer than the limit of {csv.field_size_limit():,} characters"
                raise BayespplError(f"{self.origin}:{line}: {problem}; check for an unclosed quote") from None
            if len(record) == column_count or (record := self._resize_record(record, line)):
                records.append(record)
                positions.append(line)
        self.line += reader.line_num
        columns = [list(cells) for cells in zip(*records, strict=True)] or [[] for _ in range(column_count)]
        return self._build_batch(columns, positions)

    def _resize_record(self, record: list[str], line: int) -> list[str]:
        """Pad or trim `record` to the header's width. A blank line in a multicolumn table gives an empty list."""
        column_count = len(self.header.names)
        if column_count > 1 and len(record) <= 1 and not "".join(record).strip():
            return []
        if "".join(record[column_count:]).strip():
            raise BayespplError(
                f"{self.origin}:{line}: has {len(record)} cells, but the header has {column_count}; "
                f"put quotes around a cell that contains {self.delimiter!r}, or give every column a heading"
            )
        if record and self.first_short_line is None and "".join(self.header.names[len(record) :]).strip():
            self.first_short_line = line
        return (record + [""] * column_count)[:column_count]

    def _build_batch(self, columns: list[Column], positions: RowPositions) -> RowBatch:
        # Locales that delimit with semicolons may use the point as a thousands separator.
        decimal_mark = "" if self.delimiter == ";" and len(columns) > 1 else "."
        return RowBatch(self.origin, self.header, tuple(columns), positions, decimal_mark=decimal_mark)


def _has_row_names(headings: list[str], header_line: str, rows: list[list[str]], row_lines: list[str]) -> bool:
    """Return whether each row begins with a name that has no heading, as R's `write.table` writes by default.

    The quotes that R puts around headings and row names distinguish this from a stray delimiter in a cell.
    """
    nonblank_rows = [(row, line) for row, line in zip(rows, row_lines, strict=True) if row]
    return (
        header_line.startswith('"')
        and all(len(row) == len(headings) + 1 and line.startswith('"') for row, line in nonblank_rows)
        and len({row[0] for row, _ in nonblank_rows}) == len(nonblank_rows)
        and any(row[-1].strip() for row, _ in nonblank_rows)
    )


def _find_nonblank_lines(content: bytes) -> NDArray[np.intp]:
    """Return the zero-based indices of the lines with at least one byte before the line terminator."""
    padded_bytes = np.frombuffer(b"\n" + content, np.uint8)
    first_bytes = padded_bytes[1:][padded_bytes[:-1] == ord("\n")]
    return np.flatnonzero((first_bytes != ord("\n")) & (first_bytes != ord("\r")))


def _parse_leading_records(lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the candidate header records for `delimiter`, and the line number on which each ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, end_lines = [], []
    with suppress(csv.Error):  # With the wrong delimiter, a cell can exceed the field size limit.
        for record in islice(reader, MAX_TITLE_ROWS + 1):
            records.append(record)
            end_lines.append(reader.line_num)
    return records, end_lines
