"""Detection of saved warm-up rows in the CSV files of CmdStan and RStan."""

import re

from bayesppl.utils.file_io import PathLike, read_bytes

_SETTING = re.compile(rb"^#\s*(\w+)\s*=\s*(\w+)", re.MULTILINE)
_ADAPTATION_END = re.compile(rb"^#\s*Adaptation terminated", re.MULTILINE)
_DATA_LINE = re.compile(rb"^[^#\s]", re.MULTILINE)


def count_warmup_rows(path: PathLike) -> int:
    """Return the number of leading rows that the file's comments identify as warm-up."""
    content = read_bytes(path)
    if not (header := _DATA_LINE.search(content)):
        return 0
    if adaptation_end := _ADAPTATION_END.search(content, header.end()):
        return len(_DATA_LINE.findall(content, header.end(), adaptation_end.start()))
    settings = dict(_SETTING.findall(content, 0, header.start()))
    if settings.get(b"save_warmup") not in (b"1", b"true") or settings.get(b"algorithm", b"").lower() == b"fixed_param":
        return 0
    iterations, thin = settings.get(b"num_warmup", settings.get(b"warmup", b"0")), settings.get(b"thin", b"1")
    return -(-int(iterations) // max(int(thin), 1)) if iterations.isdigit() and thin.isdigit() else 0
