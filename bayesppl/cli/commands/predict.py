"""`bayesppl predict`: compute a posterior for each row of a table."""

import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from bayesppl.cli.options import add_scenario_options, add_scheduler_option
from bayesppl.cli.output import print_error, print_json, show_progress
from bayesppl.errors import format_name_list

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from bayesppl.api.predict import PredictionJob
    from bayesppl.spec.scenario import Scenario


@click.command("predict", short_help="A posterior for each row of a table.")
@add_scenario_options
@click.argument("rows")
@click.option("--output", metavar="FILE", help="Write .csv, .tsv or .parquet, in place of CSV on standard output.")
@add_scheduler_option
def command(scenario: Scenario, as_json: bool, rows: str, output: str | None, executor: Executor | None) -> None:
    """Answer FILE once for each row of ROWS, a CSV, TSV, xlsx or Parquet file.

    A column named after a variable is evidence, and an empty cell is unobserved. Other columns are carried through.
    With covariate columns, each row is a new row of the data, and its variables are predicted from one fit.
    """
    from bayesppl.api.predict import PredictionJob
    from bayesppl.api.predictor import Predictor
    from bayesppl.tabular.writer import write_batches, write_delimited

    prediction = PredictionJob(
        Predictor(scenario), executor, has_explicit_ask=bool(click.get_current_context().params["ask"])
    )
    writes_to_terminal = output is None and sys.stdout.isatty()  # A bar would garble the rows.
    with nullcontext() if writes_to_terminal else show_progress("Predicting") as update_progress:
        batches = prediction.stream_file(rows, update_progress)
        json_columns = {}
        if output is not None:
            write_batches(batches, output)
        elif as_json:
            json_columns = _build_json_columns(prediction, list(batches))
        else:
            write_delimited(batches, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    _print_notes(prediction)
    if as_json:
        print_json(json_columns | _build_json_summary(prediction))


def _print_notes(prediction: PredictionJob) -> None:
    print_error(f"Evidence from: {', '.join(prediction.evidence_columns) or 'no column'}")
    if prediction.covariate_columns:
        print_error(f"Covariates from: {', '.join(prediction.covariate_columns)}")
    if prediction.passthrough_columns:
        names = format_name_list(name or "(no name)" for name in prediction.passthrough_columns.values())
        print_error(f"Carried through, not evidence: {names}")
    if prediction.empty_rows.count:
        print_error(
            prediction.empty_rows.format_warning("no evidence, and the scenario's own answer", prediction.row_count)
        )
    for warning in prediction.collect_warnings():
        print_error(warning)


def _build_json_columns(prediction: PredictionJob, batches: list[Any]) -> dict[str, Any]:
    """Return the structure of `solve --json`, with a list over the rows replacing each number."""
    import pyarrow as pa

    from bayesppl.tabular.text import convert_to_text

    *columns, log_evidence = (column.to_pylist() for column in pa.concat_tables(batches).columns)
    carried = {
        name: [cell if isinstance(cell, int | float | None) else convert_to_text(cell) for cell in cells]
        for name, cells in zip(prediction.passthrough_columns.values(), columns, strict=False)
    }
    posterior: dict[str, dict[str, list]] = {}
    for answer, numbers in zip(
        prediction.predictor.output_columns, columns[len(prediction.passthrough_columns) :], strict=True
    ):
        posterior.setdefault(answer.key, {})[answer.statistic] = numbers
    return {"carried": carried, "posterior": posterior, "log_evidence": log_evidence}


def _build_json_summary(prediction: PredictionJob) -> dict[str, Any]:
    return {
        "evidence_columns": prediction.evidence_columns,
        "rows": prediction.row_count,
        "impossible_rows": prediction.impossible_rows.count,
    }
