"""`bayesppl examples`: list, print or copy the bundled examples."""

from pathlib import Path

import click

from bayesppl.api.examples import example, get_example_path, list_example_paths
from bayesppl.cli.options import add_json_option
from bayesppl.cli.output import print_error, print_json
from bayesppl.errors import BayespplError
from bayesppl.utils.file_io import read_text, write_atomically


@click.command("examples", short_help="List or copy out the bundled examples.")
@click.argument("name", required=False)
@click.option("--output", metavar="PATH", help="Copy to this file, or into this directory; nothing is overwritten.")
@add_json_option
def command(name: str | None, output: str | None, as_json: bool) -> None:
    """List the bundled examples, or print the spec of the one called NAME."""
    names = [name] if name else list(list_example_paths())
    if output is not None:
        _copy_examples(names, Path(output), to_file=bool(name) and output.endswith((".yaml", ".yml")))
    if as_json:
        print_json(
            example(name).to_dict()
            if name
            else {"examples": {example_name: example(example_name).title for example_name in names}}
        )
    elif output is None and name:
        print(read_text(get_example_path(name)), end="")
    elif output is None:
        name_width = max(map(len, names))
        print(*(f"{example_name:{name_width}}  {example(example_name).title}" for example_name in names), sep="\n")


def _copy_examples(names: list[str], output: Path, to_file: bool) -> None:
    text_by_path = {output if to_file else output / f"{name}.yaml": read_text(get_example_path(name)) for name in names}
    if existing_paths := [target for target in text_by_path if target.exists()]:
        raise BayespplError(f"{existing_paths[0]}: exists already; remove it, or choose another --output")
    for target, text in text_by_path.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
        print_error(f"Wrote {target}")
