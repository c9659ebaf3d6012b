"""Coverage-guided fuzzing of one parser with atheris. A timeout or any exception but BayespplError is a failure.

    python tests/fuzz/fuzz.py TARGET OUTPUT_DIRECTORY [-max_total_time=600]

OUTPUT_DIRECTORY stores the corpus and the failing inputs. Other options are passed to libFuzzer.
"""

import logging
import re
import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["bayesppl"]):
    from targets import TARGETS, run_target


def build_dictionary(seeds: list[bytes]) -> str:
    """Return a libFuzzer dictionary of the seeds' tokens.

    Coverage feedback does not extend into regular expressions.
    """
    tokens = {token for seed in seeds for token in re.findall(rb"</?\w+>?|[A-Za-z_]{2,20}:?|[^\w\s]{1,2}", seed)}
    tokens |= {b"nan", b"inf", b"1e999", b"1e-999", b"-1", b"99999999999", b"/0", b"\xef\xbb\xbf", b"\xc2\xb2"}
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in token) + '"\n' for token in sorted(tokens))


def main() -> None:
    name, output_directory, *options = sys.argv[1:]
    target, target_directory = TARGETS[name], Path(output_directory) / name
    (target_directory / "corpus").mkdir(parents=True, exist_ok=True)
    seeds = target.load_seeds()
    for index, seed in enumerate(seeds):
        (target_directory / "corpus" / f"seed-{index}").write_bytes(seed)
    (target_directory / "dictionary").write_text(build_dictionary(seeds))
    logging.disable(logging.WARNING)
    warnings.simplefilter("error")
    default_options = [
        f"-dict={target_directory}/dictionary",
        f"-artifact_prefix={target_directory}/",
        "-timeout=30",
        "-max_len=4096",
    ]
    arguments = [sys.argv[0], str(target_directory / "corpus"), *default_options, "-print_final_stats=1", *options]
    atheris.Setup(arguments, lambda content: run_target(target, content, target_directory))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
