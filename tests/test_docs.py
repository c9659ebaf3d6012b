"""Runs every command and code example in the README and the manual, and checks the output that they show."""

import re
import shlex
from pathlib import Path

import pytest

from tests.optional import HAS_H5PY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ bayesppl ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = r"-?\d+(?:,\d{3}(?![\d.]))*(?:[./]\d+)?(?:e[-+]?\d+)?"
SAMPLING_COMMANDS = ("check", "sample", "calibrate")


def extract_words(text):
    return set(re.findall(r"[A-Za-z_]{3,}", text))


def extract_numbers(text):
    """Return the numbers as printed, except that full-precision floats are rounded to 12 digits."""
    return {f"{float(token):.12g}" if re.search(r"\.\d{12}", token) else token for token in re.findall(NUMBER, text)}


def extract_exact_numbers(text):
    """Return the numbers that do not depend on draws: those in a column "exact", or followed by "exactly"."""
    numbers = set(re.findall(rf"({NUMBER})\s+exactly", text))
    column_end = None
    for line in text.splitlines():
        if header := re.search(r"  exact(?=  )", line):
            column_end = header.end()
        elif not line.strip():
            column_end = None
        numbers |= {match[0] for match in re.finditer(NUMBER, line) if match.end() == column_end}
    return numbers


def find_missing_tokens(command, documented_output, actual_output):
    extract = extract_exact_numbers if command in SAMPLING_COMMANDS else extract_numbers
    missing_words = extract_words(documented_output) - extract_words(actual_output)
    return missing_words | (extract(documented_output) - extract_numbers(actual_output))


def run_console_block(block, cli):
    for line, documented_output in COMMAND.findall(block):
        arguments = shlex.split(line.replace("\\\n", " "), comments=True)
        redirect_path = None
        if ">" in arguments:
            *arguments, _, redirect_path = arguments
        result = cli(*arguments)
        documented_status = re.search(r"# .*exits? (\d)", line)
        shows_disagreement = re.search(r"disagree\b", documented_output.lower()[:200]) is not None
        expected_status = int(documented_status[1]) if documented_status else int(shows_disagreement)
        assert result.status == expected_status, f"{line}\n{result.out}{result.err}"
        missing_tokens = find_missing_tokens(arguments[0], documented_output, result.out + result.err)
        assert not missing_tokens, f"{line}\n{result.out}"
        if redirect_path:
            Path(redirect_path).write_text(result.out, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    namespace = {"__name__": "__main__"}
    text = page.read_text(encoding="utf-8")
    for language, title, block in CODE_BLOCK.findall(text if HAS_H5PY else re.sub(r"\.nc\b", ".parquet", text)):
        if title:
            Path(title).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language == "console":
            run_console_block(block, cli)


@pytest.mark.parametrize(
    ("command", "documented_output", "expected"),
    [
        ("solve", "a=yes   0.6668   0.6642", {"0.6668"}),
        ("solve", "a=yes   0.6667   0.6640", {"0.6640"}),
        ("check", "event    exact  sampled\na=yes   0.6668   0.6642", {"0.6668"}),
        ("check", "event    exact  sampled\na=yes   0.6667   0.6640", set()),
    ],
)
def test_wrong_documented_number_is_detected(command, documented_output, expected):
    actual_output = "event    exact  sampled\na=yes   0.6667   0.6642"
    assert find_missing_tokens(command, documented_output, actual_output) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
