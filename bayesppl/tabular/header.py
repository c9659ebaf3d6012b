"""Header row detection, and matching of column headings to expected names."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from string import digits
from typing import NamedTuple

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.tabular.text import NameMatcher, convert_to_text, make_match_key

MAX_TITLE_ROWS = 100
MAX_COLUMNS = 200_000

_MAX_FUZZY_COMPARISONS = 20_000
# Minimum difflib similarity ratios for suggesting a name, and for treating a heading as misspelled.
_SUGGESTION_CUTOFF = 0.7
_MISSPELLING_CUTOFF = 0.82
_WORD_PATTERN = re.compile(r"[^\W_]+")
_ID_HEADING_PATTERN = re.compile(r"|id|.*[_ ]id|unnamed: \d+|__index_level_\d+__")

logger = logging.getLogger("bayesppl")


@dataclass(frozen=True)
class Header:
    """The result of matching a header row.

    Attributes:
        names: For each column, the expected name that it matches, or else its original heading.
        matched_names: The expected names that have a column, in column order.
        unmatched_indices: The indices of the columns that match no expected name.
    """

    names: tuple[str, ...]
    matched_names: tuple[str, ...]
    unmatched_indices: tuple[int, ...]


class HeaderScore(NamedTuple):
    """Lexicographic rank of a candidate header row."""

    match_count: int
    width: int


class HeaderRow(NamedTuple):
    score: HeaderScore
    row_index: int


class HeaderMatcher:
    """Matches column headings to the names that a caller can use.

    Args:
        names: The expected column names. A table need not have all of them.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.names = list(dict.fromkeys(names))
        self._name_matcher = NameMatcher(self.names)

    def find_header_row(self, rows: Sequence[Sequence[object]]) -> HeaderRow:
        """Return the first row that contains an expected name and is not a title, or else the first nonblank row.

        A title is narrower than the highest-scoring row, and matches fewer names or the same names. The highest score
        alone is not sufficient, because data cells may also equal an expected name.
        """
        rows = rows[: MAX_TITLE_ROWS + 1] or [[]]
        row_matches = [self._find_matched_indices(row) for row in rows]
        scores = [
            HeaderScore(len(matches), _measure_width(row)) for matches, row in zip(row_matches, rows, strict=True)
        ]
        best_score = max(scores)
        if not best_score.match_count:
            header_index = next((index for index, score in enumerate(scores) if score.width), 0)
            return HeaderRow(scores[header_index], header_index)
        best_matches = row_matches[scores.index(best_score)]
        return next(
            HeaderRow(score, index)
            for index, (score, matches) in enumerate(zip(scores, row_matches, strict=True))
            if matches
            and (score.width >= best_score.width or (len(matches) == len(best_matches) and matches != best_matches))
        )

    def _find_matched_indices(self, row: Sequence[object]) -> set[int]:
        find_candidates = self._name_matcher.find_candidates
        return {index for cell in row[:MAX_COLUMNS] for index in find_candidates(convert_to_text(cell))[:1]}

    def match_header(self, cells: Sequence[object], location: str) -> Header:
        """Match the cells of a header row to the expected names.

        Args:
            cells: The column headings.
            location: The source location of the row, for error messages.

        Returns:
            The matched header.

        Raises:
            BayespplError: If no heading matches, a heading is ambiguous, two headings match the same name, or there
                are more than `MAX_COLUMNS` columns.
        """
        if len(cells) > MAX_COLUMNS:
            raise BayespplError(f"{location}: has more than the limit of {MAX_COLUMNS:,} columns")
        headings = [convert_to_text(cell) for cell in cells]
        matches = [self._match_heading(heading, location) for heading in headings]
        matched_names = tuple(name for name in matches if name is not None)
        for name, count in Counter(matched_names).items():
            if count > 1:
                duplicates = format_name_list(
                    f"{index + 1} ({headings[index]!r})" for index, match in enumerate(matches) if match == name
                )
                raise BayespplError(f"{location}: columns {duplicates} all match the name {name}; keep one")
        if self.names and headings and not matched_names:
            raise BayespplError(
                f"{location}: no column has a name that the scenario uses. The columns: "
                f"{_format_headings(headings, self.names)}. Names to use: {format_name_list(self.names)}"
            )
        names = tuple(name or heading for name, heading in zip(matches, headings, strict=True))
        return Header(names, matched_names, tuple(index for index, name in enumerate(matches) if name is None))

    def _match_heading(self, heading: str, location: str) -> str | None:
        names = [self.names[index] for index in self._name_matcher.find_candidates(heading)]
        if len(names) > 1:
            problem = f"column {heading!r} may mean any of {format_name_list(names)}"
            raise BayespplError(f"{location}: {problem}; write it exactly")
        return names[0] if names else None

    def find_near_matches(self, header: Header) -> list[str]:
        """Return a "did you mean" hint for each unused column that resembles an expected name without a column."""
        return list(_suggest_names(_get_unused_headings(header), self._get_missing_names(header)).values())

    def check_misspelled_columns(self, header: Header, origin: str, exempt: Collection[str] = ()) -> None:
        """Reject unused columns that closely resemble an expected name without a column.

        Args:
            header: The matched header.
            origin: The name of the table in error messages.
            exempt: Expected names to exclude from the check.

        Raises:
            BayespplError: If a heading is a probable misspelling.
        """
        missing_names = [name for name in self._get_missing_names(header) if name not in exempt]
        # Numbered names (`x2` for `x1`) and compound names (`fault_true` for `fault`) are not misspellings.
        stems = {make_match_key(name).rstrip(digits) for name in missing_names}
        keys = {heading: make_match_key(heading) for heading in _get_unused_headings(header)}
        headings = [
            heading
            for heading, key in keys.items()
            if stems.isdisjoint([key.rstrip(digits), *_WORD_PATTERN.findall(key)])
        ]
        if suggestions := _suggest_names(headings, missing_names, _MISSPELLING_CUTOFF):
            problem = f"nothing reads the column {format_name_list(suggestions.values())}"
            remedy = "correct the heading, or give it a clearly different one if it is not meant to be used"
            raise BayespplError(f"{origin}: {problem}; {remedy}")

    def check_unused_columns(self, header: Header, origin: str) -> None:
        """If an expected name has no column, reject misspelled columns and warn about other unused ones."""
        if (headings := _get_unused_headings(header)) and (missing_names := self._get_missing_names(header)):
            self.check_misspelled_columns(header, origin)
            logger.warning("%s: columns not used: %s", origin, _format_headings(headings, missing_names))

    def _get_missing_names(self, header: Header) -> list[str]:
        matched_names = set(header.matched_names)
        return [name for name in self.names if name not in matched_names]


def _get_unused_headings(header: Header) -> list[str]:
    """Return the unmatched headings, excluding id and index columns."""
    headings = (header.names[index] for index in header.unmatched_indices)
    return [heading for heading in headings if not _ID_HEADING_PATTERN.fullmatch(make_match_key(heading))]


def _suggest_names(headings: list[str], names: list[str], cutoff: float = _SUGGESTION_CUTOFF) -> dict[str, str]:
    """Map each heading with a similar name to a "did you mean" hint."""
    from difflib import get_close_matches

    name_by_key = {make_match_key(name): name for name in names}
    return {
        heading: f"{heading[:200]!r} (did you mean {name_by_key[key]!r}?)"
        for heading in headings[: 1 + _MAX_FUZZY_COMPARISONS // max(1, len(names))]
        for key in get_close_matches(make_match_key(heading[:200]), name_by_key, n=1, cutoff=cutoff)
    }


def _format_headings(headings: list[str], names: list[str]) -> str:
    """List `headings` for a message, starting with those that have a suggestion among `names`."""
    suggestions = _suggest_names(headings, names)
    other_headings = (repr(heading[:200]) for heading in headings if heading not in suggestions)
    return format_name_list([*suggestions.values(), *other_headings])


def warn_about_skipped_rows(skipped_rows: Sequence[Sequence[object]], header: Header, location: str) -> None:
    """Warn if a row above the header has as many nonblank cells: it may be data or a misspelled header."""
    if max(map(_count_nonblank_cells, skipped_rows), default=0) >= max(1, _count_nonblank_cells(header.names)):
        logger.warning("%s: taken as the header; the rows above it are skipped", location)


def _count_nonblank_cells(row: Sequence[object]) -> int:
    return sum(bool(convert_to_text(cell).strip()) for cell in row[: MAX_COLUMNS + 1])


def _measure_width(row: Sequence[object]) -> int:
    """Return the number of cells up to and including the last nonblank one."""
    widths = range(min(len(row), MAX_COLUMNS + 1), 0, -1)
    return next((width for width in widths if convert_to_text(row[width - 1]).strip()), 0)
