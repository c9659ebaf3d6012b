"""Summary statistics of draws, labeled with the spec's variable and state names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc import diagnostics
from bayesppl.mcmc.names import make_table_key, pymc_name
from bayesppl.mcmc.storage import get_draws_group
from bayesppl.spec.argument_checks import check_scenario_argument
from bayesppl.spec.scenario import Scenario

if TYPE_CHECKING:
    import xarray

type Draws = xarray.DataTree | dict[str, np.ndarray]

# In the order of `az.summary`. The interval's columns are renamed after its kind and probability.
COLUMNS = ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd", "undefined"]
OPTIONAL_COLUMNS = ("lower", "upper", "ess_tail", "mcse_sd", "undefined")
MAX_BATCH_VALUES = 50_000  # The temporary arrays of a batch fit in the processor's cache.
MAX_R_HAT = 1.05
# The convergence test thins a larger result, down to MIN_TESTED_DRAWS per chain.
MAX_TESTED_VALUES = 100_000
MIN_TESTED_DRAWS = 250


class _ScalarQuantity(NamedTuple):
    """`path` holds the keys of the quantity in nested results. `values` has axes (chain, draw)."""

    label: str
    path: tuple[str, ...]
    values: np.ndarray
    is_indicator: bool = False


def summarize(scenario: Scenario, draws: Draws) -> pandas.DataFrame:
    """Compute ArviZ's summary statistics for the scenario's queried variables.

    The interval and the tail ESS follow `stats.ci_kind` and `stats.ci_prob` in ArviZ's `rcParams`.

    Args:
        scenario: The scenario that was sampled.
        draws: The result of `sample`, or a dict of arrays with axes (chain, draw, ...) by variable name.

    Returns:
        One row per scalar or state that is queried and present in `draws`. A row such as `person=Alex` describes
        the indicator of that state, so its mean is a probability. If some draws are undefined, the column
        `undefined` gives their fraction, and the other columns describe the rest.

    Raises:
        BayespplError: If `draws` has none of the scenario's variables, or an array has the wrong shape or dtype.
    """
    check_scenario_argument(scenario)
    from arviz_base import rcParams

    kind, probability = rcParams["stats.ci_kind"], rcParams["stats.ci_prob"]
    quantities = _iter_quantities(scenario, draws, scenario.query_keys)
    rows = _map_batches(partial(_compute_statistics, kind=kind, probability=probability), quantities)
    frame = pandas.DataFrame(list(rows.values()), index=list(rows), columns=COLUMNS)
    frame = frame.drop(columns=[name for name in OPTIONAL_COLUMNS if frame[name].isna().all()])
    prefix = f"{kind}{int(probability * 100)}"
    return frame.rename(columns={"lower": f"{prefix}_lb", "upper": f"{prefix}_ub"}).fillna({"undefined": 0.0})


def find_unconverged_quantities(scenario: Scenario | None, arrays: Mapping[str, np.ndarray]) -> list[str]:
    """Return the labels of the rows, queried or not, whose R-hat exceeds MAX_R_HAT. `arrays` is keyed as the spec."""
    draw_count, value_count = next(iter(arrays.values())).shape[1], sum(array.size for array in arrays.values())
    if draw_count < diagnostics.MIN_DRAWS:
        return []
    step = max(1, min(value_count // MAX_TESTED_VALUES, draw_count // MIN_TESTED_DRAWS))
    if scenario is None:
        columns = {key: np.atleast_3d(array[:, ::step]).astype(float) for key, array in arrays.items()}
        columns = {key: np.moveaxis(array.reshape(*array.shape[:2], -1), 2, 0) for key, array in columns.items()}
        with np.errstate(all="ignore"):
            return [key for key, values in columns.items() if (_compute_r_hat(values, False) > MAX_R_HAT).any()]
    quantities = _iter_quantities(scenario, {key: array[:, ::step] for key, array in arrays.items()}, list(arrays))
    return [label for label, r_hat in _map_batches(_compute_r_hat, quantities).items() if r_hat > MAX_R_HAT]


def _map_batches(
    function: Callable[[np.ndarray, bool], np.ndarray], quantities: Iterable[_ScalarQuantity]
) -> dict[str, np.ndarray]:
    """Return one row of `function(values, is_indicator)` by label. `values` has axes (quantity, chain, draw)."""
    rows: dict[str, np.ndarray] = {}
    batches: dict[bool, dict[str, np.ndarray]] = {True: {}, False: {}}

    def flush_batch(is_indicator: bool) -> None:
        if batch := batches[is_indicator]:
            with np.errstate(all="ignore"):
                results = function(np.array(list(batch.values()), dtype=np.float64), is_indicator)
            rows.update(zip(batch, results, strict=True))
            batch.clear()

    for label, _, values, is_indicator in quantities:
        rows[label] = batches[is_indicator][label] = values  # The entry in `rows` only fixes the order.
        if len(batches[is_indicator]) * values.size >= MAX_BATCH_VALUES:
            flush_batch(is_indicator)
    for is_indicator in batches:
        flush_batch(is_indicator)
    return rows


def compute_nested_estimates(scenario: Scenario, draws: Draws) -> dict[str, Any]:
    """Estimate probabilities, means and standard deviations, nested as in `Posterior.to_dict`.

    The arguments and errors are those of `summarize`.
    """
    estimates: dict[str, Any] = {}
    for _, (*parent_keys, last_key), values, is_indicator in _iter_quantities(scenario, draws, scenario.query_keys):
        parent = reduce(lambda node, key: node.setdefault(key, {}), parent_keys, estimates)
        with np.errstate(all="ignore"):
            defined = values[~np.isnan(values)]
            mean, sd = (float(defined.mean()), float(defined.std())) if defined.size else (np.nan, np.nan)
            parent[last_key] = mean if is_indicator else {"mean": mean, "sd": sd}
    return estimates


def _iter_quantities(scenario: Scenario, draws: Draws, keys: Iterable[str]) -> Iterator[_ScalarQuantity]:
    """Yield the rows of the summary for `keys`. A state's values are indicators. An undefined value is NaN."""
    arrays = _get_arrays(draws)
    known_keys = (key for name in scenario.variables for key in (name, make_table_key(name)))
    if not any(key in arrays or pymc_name(key) in arrays for key in known_keys):
        raise BayespplError(
            f"draws: hold none of the variables {format_name_list(scenario.variables)}; pass draws of this scenario"
        )
    for key in keys:
        variable, _, is_table, _ = scenario.resolve_quantity(key)
        name = make_table_key(variable.name) if is_table else variable.name
        array = arrays.get(pymc_name(name), arrays.get(name))
        if array is None:
            continue
        array, shape = np.asarray(array), _get_event_shape(scenario, key)
        is_flat = not is_table and len(shape) > 1 and array.shape[2:] == (variable.size,)
        if (
            array.ndim < 2
            or not (is_flat or array.shape[2:] == shape)
            or array.dtype.kind not in "biuf"
            or not array.size
        ):
            raise BayespplError(
                f"draws: {name} must be numeric with shape {('chain', 'draw', *shape)}, not {array.dtype} {array.shape}"
            )
        if not is_table and len(shape) > 1:
            array = array.reshape(*array.shape[:2], variable.size)
        for label, path, values, _ in _split_into_scalars(scenario, key, array):
            if variable.states and not is_table:
                is_float = values.dtype.kind == "f"
                for index, state in enumerate(variable.states):
                    is_state = np.where(np.isnan(values), np.nan, values == index) if is_float else values == index
                    yield _ScalarQuantity(f"{label}={state}", (*path, state), is_state, is_indicator=True)
            else:
                yield _ScalarQuantity(label, path, values.astype(np.float64))


def _split_into_scalars(scenario: Scenario, key: str, array: np.ndarray) -> Iterable[_ScalarQuantity]:
    """Return the table entries or plate elements that `key` refers to. Observed elements are omitted."""
    variable, element_index, is_table, cell_index = scenario.resolve_quantity(key)
    if cell_index is not None:
        return [_ScalarQuantity(key, (key,), np.moveaxis(array, (0, 1), (-2, -1))[cell_index])]
    if element_index is not None:
        return [_ScalarQuantity(key, (key,), array[..., element_index])]
    if is_table:
        flat, names = array.reshape(*array.shape[:2], -1), scenario.list_cell_names(variable.name)
        return (_ScalarQuantity(name, (key, name), flat[..., index]) for index, name in enumerate(names))
    if variable.plate is None:
        return [_ScalarQuantity(key, (key,), array)]
    # In draws from the prior, the observed elements vary too.
    is_sampled = np.isnan(scenario.observations[key].values) | (array != array[0, 0]).any(axis=(0, 1))
    return (
        _ScalarQuantity(f"{key}[{label}]", (key, str(label)), array[..., index])
        for index, label in enumerate(scenario.get_element_labels(key))
        if is_sampled[index]
    )


def _get_event_shape(scenario: Scenario, key: str) -> tuple[int, ...]:
    variable, _, is_table, _ = scenario.resolve_quantity(key)
    if is_table:
        return (*(len(parent.states) for parent in variable.cpd.given), len(variable.states))
    return variable.shape


def _get_arrays(draws: Draws) -> Mapping[str, np.ndarray]:
    if isinstance(draws, dict):
        return draws
    return {name: variable.values for name, variable in get_draws_group(draws).variables.items() if variable.ndim > 1}


def _compute_statistics(values: np.ndarray, is_indicator: bool, kind: str, probability: float) -> np.ndarray:
    """Map `values`, with axes (quantity, chain, draw), to a table with axes (quantity, COLUMNS)."""
    table = _compute_defined_statistics(values, is_indicator, kind, probability)
    for index in np.flatnonzero(np.isnan(values).any(axis=(1, 2))):
        is_defined = ~np.isnan(values[index])
        table[index] = np.nan
        if is_defined.any():
            # The defined draws of each chain are again a Markov chain, but the lengths differ.
            pooled = _compute_defined_statistics(values[index][is_defined][None, None], is_indicator, kind, probability)
            table[index] = pooled[0]
            table[index, COLUMNS.index("r_hat")] = _compute_r_hat(values[index, None], is_indicator)[0]
        table[index, COLUMNS.index("undefined")] = 1 - is_defined.mean()
    return table


def _compute_defined_statistics(values: np.ndarray, is_indicator: bool, kind: str, probability: float) -> np.ndarray:
    """Like `_compute_statistics`, without NaN. Rank normalization is affine on indicators, so they skip it."""
    pooled = values.reshape(len(values), -1)
    columns = dict.fromkeys(COLUMNS, np.full(len(values), np.nan))
    columns["mean"] = pooled.mean(axis=1)
    if not is_indicator:
        quantiles = np.quantile(pooled, [(1 - probability) / 2, (1 + probability) / 2], axis=1)
        columns["lower"], columns["upper"] = quantiles if kind == "eti" else _compute_hdi(pooled, probability)
    if values.shape[-1] >= diagnostics.MIN_DRAWS:
        split_draws = diagnostics.split_chains(values)
        columns["sd"], columns["ess_bulk"] = pooled.std(axis=1, ddof=1), diagnostics.compute_ess(split_draws)
        columns["mcse_mean"] = columns["sd"] / np.sqrt(columns["ess_bulk"])
        columns["r_hat"] = _compute_r_hat(values, is_indicator)
        if not is_indicator:
            columns["ess_bulk"] = diagnostics.compute_ess(diagnostics.normalize_ranks(split_draws))
            tail_indicators = [(split_draws <= quantile[:, None, None]).astype(np.float64) for quantile in quantiles]
            columns["ess_tail"] = np.fmin(*map(diagnostics.compute_ess, tail_indicators))
            squares = (values - columns["mean"][:, None, None]) ** 2
            square_ess = diagnostics.compute_ess(diagnostics.split_chains(squares))
            columns["mcse_sd"] = np.sqrt(squares.var(axis=(1, 2)) / square_ess / squares.mean(axis=(1, 2)) / 4)
    return np.column_stack(list(columns.values()))


def _compute_r_hat(values: np.ndarray, is_indicator: bool) -> np.ndarray:
    """Return the rank-normalized split R-hat of each quantity. An undefined value ranks below all others."""
    if is_indicator:
        return diagnostics.compute_r_hat(diagnostics.split_chains(np.fmax(values, -1)))
    split_draws = diagnostics.split_chains(np.nan_to_num(values, nan=np.finfo(np.float64).min))
    deviations = np.abs(split_draws - np.median(split_draws, axis=(1, 2), keepdims=True))
    return np.fmax(*(diagnostics.compute_r_hat(diagnostics.normalize_ranks(x)) for x in (split_draws, deviations)))


def _compute_hdi(pooled: np.ndarray, probability: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of the shortest interval with mass `probability`, for each row of `pooled`."""
    sorted_draws, span = np.sort(pooled, axis=1), min(int(probability * pooled.shape[1]), pooled.shape[1] - 1)
    starts = (sorted_draws[:, span:] - sorted_draws[:, : pooled.shape[1] - span]).argmin(axis=1)
    return sorted_draws[np.arange(len(pooled)), starts], sorted_draws[np.arange(len(pooled)), starts + span]
