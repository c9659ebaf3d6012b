"""The methods of Posterior that combine it with layers above `exact`: ArviZ data and table input."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.exact.posterior import Posterior
from bayesppl.spec.new_rows import depends_on_row_order, is_row_variable
from bayesppl.utils.arguments import require_integer, require_seed

if TYPE_CHECKING:
    import pandas as pd
    import xarray

    from bayesppl.tabular.reader import TableSource


def draw_samples(
    posterior: Posterior, draws: int, seed: int | None, chains: int, names: Sequence[str] | None
) -> xarray.DataTree:
    """Implement `Posterior.draw_samples`."""
    import xarray

    from bayesppl.mcmc.dataset import build_dataset, check_result_size
    from bayesppl.mcmc.options import MAX_CHAINS

    require_integer("draws", draws, 1)
    require_integer("chains", chains, 1, MAX_CHAINS)
    require_seed(seed)
    first_draw = posterior.draw_arrays(1, np.random.default_rng(0), names)
    check_result_size(draws * chains, sum(array.size for array in first_draw.values()))
    arrays = posterior.draw_arrays(draws * chains, np.random.default_rng(seed), names)
    values = {key: array.reshape(chains, draws, *array.shape[1:]) for key, array in arrays.items()}
    attributes = {"inference_library": "bayesppl", "sampler": "independent draws from the exact posterior"}
    return xarray.DataTree.from_dict({"posterior": build_dataset(posterior.scenario, values, attributes)})


def predict_rows(
    posterior: Posterior, rows: TableSource, ask: Sequence[str] | str | None, quantiles: Sequence[float]
) -> pd.DataFrame:
    """Implement `Posterior.predict_rows`."""
    import pandas as pd

    from bayesppl.api.predict import LOG_EVIDENCE, PredictionJob
    from bayesppl.api.row_predictor import RowPredictor, select_row_query
    from bayesppl.exact.hybrid.posterior import HybridPosterior

    scenario = posterior.scenario
    scenario.check_decisions()
    row_names = [name for name, variable in scenario.variables.items() if is_row_variable(variable)]
    if not row_names or not isinstance(posterior, HybridPosterior):
        raise BayespplError(
            "predict_rows: no variable has `per: row`; for rows of evidence, use bp.Updater(scenario).predict(rows)"
        )
    levels = [quantiles] if isinstance(quantiles, Real | str | None) else list(quantiles)
    if not all(isinstance(level, Real) and not math.isnan(level) and 0 < float(level) < 1 for level in levels):
        raise BayespplError(f"predict_rows: quantiles must be numbers strictly between 0 and 1, not {quantiles!r}")
    keys = select_row_query(scenario.asking(ask) if ask else scenario, bool(ask))
    if other_keys := [key for key in keys if key not in row_names]:
        raise BayespplError(
            f"predict_rows: ask must name `per: row` variables ({format_name_list(row_names)}), "
            f"not {format_name_list(other_keys)}"
        )
    if depends_on_row_order(scenario) and not isinstance(rows, pd.DataFrame | list | tuple):
        raise BayespplError("predict_rows: the rows continue a sequence, so pass them as one DataFrame or list")
    predictor = RowPredictor(scenario, keys, list(dict.fromkeys(map(float, levels))), posterior)
    frame = PredictionJob(predictor, ignored_names=keys).predict_table(rows)
    return frame.drop(columns=LOG_EVIDENCE)
