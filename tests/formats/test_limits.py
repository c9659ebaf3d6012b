import gzip
import os
import subprocess
import sys

import pytest

from bayesppl.errors import BayespplError
from bayesppl.formats.registry import load
from tests.formats.lawn import assert_same_network, build_lawn_scenario, write_edited_sample

EXTERNAL_FILE_CONTENT = "the text of another file"


def write_xml_with_doctype(directory, doctype, title):
    path = write_edited_sample(directory, "lawn.xml", "<NAME>Lawn<", f"<NAME>{title}<")
    text = path.read_text()
    path.write_text(text[: text.index("<!DOCTYPE")] + doctype + text[text.index("]>") + 2 :])
    return path


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE BIF [<!ENTITY x SYSTEM "{directory}/secret.txt">]>',
        '<!DOCTYPE BIF [<!ENTITY % more SYSTEM "{directory}/more.dtd"> %more;]>',
        '<!DOCTYPE BIF SYSTEM "{directory}/more.dtd">',
        '<!DOCTYPE BIF [<!ENTITY a "aaaaaaaaaa"><!ENTITY x "&a;&a;&a;&a;&a;&a;">]>',
    ],
)
def test_xml_entities_are_rejected(tmp_path, doctype):
    (tmp_path / "secret.txt").write_text(EXTERNAL_FILE_CONTENT)
    (tmp_path / "more.dtd").write_text(f'<!ENTITY x "{EXTERNAL_FILE_CONTENT}">')
    with pytest.raises(BayespplError, match="entities are never expanded") as error_info:
        load(write_xml_with_doctype(tmp_path, doctype.format(directory=tmp_path.as_uri()), "&x;"))
    assert EXTERNAL_FILE_CONTENT not in str(error_info.value)


def test_external_dtd_is_ignored(tmp_path):
    (tmp_path / "more.dtd").write_text("not a DTD <")
    doctype = f'<!DOCTYPE BIF SYSTEM "{tmp_path.as_uri()}/more.dtd">'
    assert_same_network(load(write_xml_with_doctype(tmp_path, doctype, "Lawn")), build_lawn_scenario())


def build_wide_bif(parent_count, state_count=2, child_count=1):
    labels, row = ", ".join(f"s{index}" for index in range(state_count)), " ".join(["1"] + ["0"] * (state_count - 1))
    roots = [f"p{index}" for index in range(parent_count)]
    parents_by_name = dict.fromkeys(roots, "") | {f"c{index}": " ".join(roots) for index in range(child_count)}
    return "".join(
        f"variable {name} {{ type discrete [{state_count}] {{ {labels} }}; }} "
        f"probability ({name} {given}) {{ default {row}; }}\n"
        for name, given in parents_by_name.items()
    )


OVERSIZED_INPUTS = {
    "cells.bif": (build_wide_bif(30), "limit of 20,000,000"),
    "cells-in-all.bif": (build_wide_bif(21, child_count=1000), "limit of 20,000,000"),
    "parents.bif": (build_wide_bif(100, state_count=1), "limit of 30 parents"),
    "states.bif": ("variable a { type discrete [999999999] { x }; }", "limit of 100,000 states"),
    "states.uai": ("BAYES 1 999999999999", "limit of 100,000 states"),
    "states-in-all.uai": ("BAYES 50000 " + "100000 " * 50000, "more states than"),
    "comments.uai": ("#\n" * 1_000_001, "limit of 1,000,000 comments"),
    "attributes.net": ("net {" + "a=1;" * 1_000_001, "limit of 1,000,000 attributes"),
    "tables.bif": ("probability (a) {}" * 200_001, "limit of 200,000 tables"),
    "deep.xml": ("<BIF>" + "<a>" * 100_000, "limit of 100 levels"),
    "attributes.xdsl": (
        "<!DOCTYPE smile [<!ATTLIST a " + " ".join(f'a{index} CDATA "x"' for index in range(999)) + ">]><smile/>",
        "limit of 200 attributes",
    ),
    # These inputs take quadratic time if a pattern backtracks.
    "comments.bif": ("/* " * 300_000, "never closed"),
    "properties.bif": ('property a "' * 100_001, "is it a BIF file"),
    "spaces.bif": ("variable a" + " " * 1_000_000, "truncated"),
    "quotes.net": ('% \n"' + '\\"' * 300_000, "expected net, node or potential"),
    "spaces.net": ("node a { b = " + " " * 1_000_000, "expected `name = value;`"),
    "deep.net": ("node a { states = (x); } potential (a) { data = " + "(" * 1_000_000 + "; }", "0 numbers"),
    "digits.net": (
        "continuous node a { } potential (a) { data = normal (" + "1" * 300_000 + "x, 1); }",
        "not linear",
    ),
}
LOAD_SCRIPT = """
import resource, sys
from bayesppl.errors import BayespplError
from bayesppl.formats.registry import load
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        load(path)
    except BayespplError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and RLIMIT_CPU")
def test_oversized_input_is_rejected_within_resource_limits(tmp_path):
    expected = {name: message for name, (_, message) in OVERSIZED_INPUTS.items()} | {"bomb.bif.gz": "limit of 256 MB"}
    for name, (text, _) in OVERSIZED_INPUTS.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "bomb.bif.gz").write_bytes(gzip.compress(b" " * 2**22) * 1000)
    result = subprocess.run(
        [sys.executable, "-c", LOAD_SCRIPT, *(tmp_path / name for name in expected)],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.stderr == ""
    for (name, message), line in zip(expected.items(), result.stdout.splitlines(), strict=True):
        assert name in line
        assert message in line
        assert len(line) < 500
