"""Reading and writing of scenarios, dispatched by file extension. Each format's module is imported on first use."""

import os
import re
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from bayesppl.errors import BayespplError
from bayesppl.formats.unsupported import UNSUPPORTED_FORMATS, format_unsupported_error
from bayesppl.spec.argument_checks import check_path_argument
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, write_atomically

if TYPE_CHECKING:
    from bayesppl.formats.network_exporter import NetworkExporter

SPEC_EXTENSIONS = (".yaml", ".yml", ".json")
# File extension -> format name. The module `bayesppl.formats.<lowercase name>` implements NetworkFormat.
NETWORK_FORMATS = {
    ".bif": "BIF",
    ".xml": "XMLBIF",
    ".xmlbif": "XMLBIF",
    ".bifxml": "XMLBIF",
    ".net": "NET",
    ".hugin": "NET",
    ".oobn": "NET",
    ".xdsl": "XDSL",
    ".uai": "UAI",
    ".dsc": "DSC",
    ".dne": "DNE",
    ".dnet": "DNE",
}
READ_ONLY_FORMATS = ("DNE", "DSC")


class NetworkFormat(Protocol):
    """The functions that the module of a network format defines. A read-only format has only the first."""

    def read_network(self, path: PathLike) -> Scenario:
        """Read a network file and any companion files."""

    def serialize_network(self, exporter: NetworkExporter) -> dict[str, str]:
        """Return the text of each output file by path: the network file first, then any companion files."""


def get_format_extension(path: PathLike) -> str:
    """Return the lowercase extension that selects the format, such as `.bif` for `Asia.BIF.gz`.

    Args:
        path: The path of a spec or network file.

    Raises:
        BayespplError: If `path` is not a path or its extension is unknown.
    """
    check_path_argument(path)
    extension = os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]
    if extension in UNSUPPORTED_FORMATS:
        raise BayespplError(f"{path}: {format_unsupported_error(extension)}")
    if extension not in NETWORK_FORMATS and extension not in SPEC_EXTENSIONS:
        extensions = ", ".join([*SPEC_EXTENSIONS, *NETWORK_FORMATS])
        raise BayespplError(f"{path}: unknown file extension; use one of {extensions}, with or without .gz")
    return extension


def load(path: PathLike) -> Scenario:
    """Read a scenario from a spec or a network file.

    Args:
        path: A YAML, JSON, BIF, XMLBIF, NET, XDSL, UAI, DSC or DNE file, optionally gzipped. The extension selects
            the format.

    Returns:
        The validated scenario.

    Raises:
        BayespplError: If the file is unreadable, malformed or exceeds a size limit, or its extension is unknown.
    """
    extension = get_format_extension(path)
    try:
        if extension in SPEC_EXTENSIONS:
            from bayesppl.formats.spec_yaml import read_spec

            return read_spec(path)
        return _import_format(NETWORK_FORMATS[extension]).read_network(path)
    except MemoryError:
        raise BayespplError(f"{path}: is too large for the available memory; is it the right file?") from None


def write_scenario(scenario: Scenario, path: PathLike) -> None:
    """Write a scenario atomically. Anything that the format omits is logged as a warning on the logger `bayesppl`.

    Args:
        scenario: The scenario to write.
        path: The destination. The extension selects the format, and `.gz` adds compression.

    Raises:
        BayespplError: If the format cannot represent a variable or a name, or the file cannot be written.
    """
    extension, destination = get_format_extension(path), os.fspath(path)
    if extension == ".json":
        _write_files({destination: _format_json(scenario)})
    elif extension in SPEC_EXTENSIONS:
        from bayesppl.formats.spec_yaml import format_spec

        _write_files({destination: format_spec(scenario)})
    else:
        from bayesppl.formats.network_exporter import NetworkExporter

        format_name = NETWORK_FORMATS[extension]
        if format_name in READ_ONLY_FORMATS:
            raise BayespplError(f"{path}: {format_name} can be read but not written; use .net, .xdsl or .bif")
        exporter = NetworkExporter(scenario, destination, format_name)
        _write_files(_import_format(format_name).serialize_network(exporter))
        exporter.log_warnings()


@cache
def _import_format(format_name: str) -> NetworkFormat:
    return cast(NetworkFormat, import_module(f"bayesppl.formats.{format_name.lower()}"))


def _format_json(scenario: Scenario) -> str:
    import json

    text = json.dumps(scenario.to_dict(), indent=1, ensure_ascii=False)
    # JSON specs are read by the YAML parser, which accepts these characters only as escape sequences.
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _write_files(text_by_path: dict[str, str]) -> None:
    """Write a file and its companion files as one transaction."""
    companion_paths = [Path(path) for path in text_by_path][1:]
    backups: dict[Path, bytes | None] = {}
    try:
        with ExitStack() as stack:
            for path, text in text_by_path.items():
                stack.enter_context(write_atomically(path)).write_bytes(_encode_text(text, path))
            backups = {path: path.read_bytes() if path.exists() else None for path in companion_paths}
    except BaseException:
        # Companion files are renamed first, so they must be rolled back if renaming the main file fails.
        for companion_path, content in backups.items():
            with suppress(OSError, BayespplError):
                _restore_file(companion_path, content)
        raise


def _encode_text(text: str, path: str) -> bytes:
    import gzip

    content = text.encode()
    return gzip.compress(content, compresslevel=6, mtime=0) if path.lower().endswith(".gz") else content


def _restore_file(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    else:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
