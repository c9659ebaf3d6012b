"""The result interface shared by the discrete and the hybrid solver."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import islice, product
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.exact.features import CrossCovariance, Feature, center_state_values, group_features, iterate_features
from bayesppl.spec.ir.variables import DirichletCPD
from bayesppl.spec.quantities import Quantity, format_quantity_key, list_scalar_quantities
from bayesppl.utils.arguments import require_integer
from bayesppl.utils.display import Displayable
from bayesppl.utils.late_binding import load_module

if TYPE_CHECKING:
    import pandas as pd
    import xarray

    from bayesppl.spec.scenario import Scenario
    from bayesppl.tabular.reader import TableSource

MAX_JOINT_SIZE = 2**22
MAX_COVARIANCE_SIZE = 2_000


class NumericMarginal(Protocol):
    """Posterior distribution of a scalar. `mean` and `sd` are None if undefined; the methods are vectorized."""

    @property
    def mean(self) -> float | None: ...

    @property
    def sd(self) -> float | None: ...

    @property
    def integer(self) -> bool: ...

    @property
    def undefined_probability(self) -> float:
        """Posterior mass on which the parameters are invalid. The other members are conditional on the rest."""

    def cdf(self, x: ArrayLike) -> Any: ...

    def quantile(self, q: ArrayLike) -> Any: ...

    def density(self, x: ArrayLike) -> Any: ...


class StateProbabilities(dict[str, float | Fraction]):
    """The probability of each state, given that the variable is defined. All are zero if it never is.

    Attributes:
        undefined_probability: Posterior mass on which the variable's parameters are invalid.
    """

    undefined_probability = 0.0


class MostProbable(dict[str, str]):
    """A marginal MAP assignment, as a dict from variable name to state.

    Attributes:
        probability: Joint posterior probability of the assignment; a Fraction with `fractions=True`.
        log_probability: Its natural logarithm.
    """

    def __init__(
        self, states: Mapping[str, str], log_probability: float, rational_probability: Fraction | None = None
    ) -> None:
        super().__init__(states)
        self.log_probability = min(log_probability, 0.0)
        self.probability = math.exp(self.log_probability) if rational_probability is None else rational_probability


class Posterior(Displayable, Mapping[str, Any]):
    """Exact posterior marginals, as a mapping over the queried variables. Others are computed on demand.

    A value is a dict from state to probability, a NumericMarginal, or a mapping of those by plate element or
    table cell.

    Attributes:
        scenario: The scenario that was solved.
        log_evidence: Log probability or log density of the evidence; None under an improper prior.
        method: Description of the inference method.
        error: Estimate of the largest absolute error in any probability; 0 for a closed form.
    """

    scenario: Scenario
    log_evidence: float
    method: str
    error: float = 0.0

    @abstractmethod
    def __getitem__(self, name: str) -> Any:
        """Return the posterior marginal of `name`, or raise BayespplError if there is no such variable."""

    @abstractmethod
    def joint_tables(self, groups: Sequence[Sequence[str]]) -> Sequence[np.ndarray | None]:
        """Compute several joint distributions, sharing work between them.

        Args:
            groups: Sequences of distinct names of variables that have states.

        Returns:
            For each group, an array with one axis for each variable, or None if it is intractable.

        Raises:
            BayespplError: If a group is invalid.
        """

    @abstractmethod
    def most_probable(self, names: Sequence[str] | None = None) -> MostProbable:
        """Compute the marginal MAP assignment of `names`; all other variables are summed out.

        Args:
            names: Variables that have states. Defaults to the queried variables.

        Returns:
            The assignment and its posterior probability.

        Raises:
            BayespplError: If a name is invalid.
            NoExactAnswerError: If the maximization is intractable.
        """

    def _compute_cross_covariance(self, features: Sequence[Feature]) -> CrossCovariance:
        """Return the covariances of `features`, each of which has a finite and positive standard deviation."""
        raise NotImplementedError(f"{type(self).__name__} must override this method or `compute_covariance`")

    def compute_covariance(self, *names: str) -> "pd.DataFrame":  # noqa: UP037 (`inspect.signature` evaluates annotations)
        """Compute the posterior covariance matrix, in closed form or by quadrature.

        A plated variable has one row for each element, and a Dirichlet table one for each cell. A categorical variable
        has one row if its states are numbers, or `yes` (1) and `no` (0). Any other has one indicator for each state,
        labeled as in `person=Alex`.

        Args:
            *names: Variables, elements, tables or cells. Defaults to the queried ones.

        Returns:
            A symmetric DataFrame. The row and column of a quantity are NaN if it has no finite variance, or a positive
            `undefined_probability`. `attrs["method"]` describes the method, and `attrs["error"]` estimates the absolute
            error of any correlation.

        Raises:
            BayespplError: If a name is unknown, or the matrix would have more than `MAX_COVARIANCE_SIZE` rows.
            NoExactAnswerError: If no exact method covers some pair. `draw_samples` then gives an estimate.
        """
        import pandas as pd

        features = self._list_features(names or self.scenario.query_keys)
        sds = np.array([feature.sd for feature in features])
        matrix, varying = 0 * np.outer(sds, sds), np.flatnonzero(sds > 0)
        cross = self._compute_cross_covariance([features[position] for position in varying])
        matrix[np.ix_(varying, varying)] = (cross.matrix + cross.matrix.T) / 2
        for key, positions in group_features(features).items():
            if len(positions) > 1:
                values = center_state_values(features, positions)
                matrix[np.ix_(positions, positions)] = values * np.array(list(self[key].values()), float) @ values.T
        np.fill_diagonal(matrix, sds**2)
        labels = [feature.label for feature in features]
        frame = pd.DataFrame(matrix, labels, labels)
        frame.attrs = {"method": cross.method, "error": float(cross.error)}
        return frame

    def _list_features(self, names: Sequence[str]) -> list[Feature]:
        quantities = {
            format_quantity_key(quantity): quantity
            for name in names
            for quantity in list_scalar_quantities(self.scenario.resolve_quantity(name))
        }
        features = (feature for key, item in quantities.items() for feature in iterate_features(key, item, self[key]))
        if (
            len(quantities) > MAX_COVARIANCE_SIZE
            or len(selected := list(islice(features, MAX_COVARIANCE_SIZE + 1))) > MAX_COVARIANCE_SIZE
        ):
            raise BayespplError(
                f"compute_covariance: the matrix would have more than {MAX_COVARIANCE_SIZE:,} rows; pass fewer names"
            )
        return selected

    @abstractmethod
    def _draw_quantities(
        self, quantities: Sequence[Quantity], count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the arrays of `draw_arrays` for whole variables and tables."""

    def draw_arrays(
        self, count: int, rng: np.random.Generator, names: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Draw independent samples from the joint posterior, as plain arrays.

        Args:
            count: The number of draws.
            rng: The source of randomness.
            names: Variables and Dirichlet tables (`x.p`) to return; an element or cell selects the whole array.
                Defaults to every table and every variable that is not wholly observed or set by `do`, asked or not.

        Returns:
            By name, an array with axes (draw, *element axes). A categorical value is a state index.

        Raises:
            BayespplError: If `count` is not a positive integer, or a name is unknown.
            NoExactAnswerError: If the exact representation of the posterior cannot be sampled.
        """
        require_integer("count", count, 1)
        quantities = self._select_arrays(names)
        return dict(zip(quantities, self._draw_quantities(list(quantities.values()), count, rng), strict=True))

    def draw_samples(
        self, draws: int = 1000, seed: int | None = None, chains: int = 1, names: Sequence[str] | None = None
    ) -> "xarray.DataTree":  # noqa: UP037 (`inspect.signature` evaluates annotations)
        """Draw independent samples from the exact joint posterior. No Markov chain is involved.

        Args:
            draws: The number of draws in each chain.
            seed: The same seed gives the same draws.
            chains: The length of the chain axis, for tools that need several chains.
            names: The variables and tables to return, as in `draw_arrays`.

        Returns:
            ArviZ data with the layout of `bayesppl.sample`. An element is NaN in a draw where it is undefined.

        Raises:
            BayespplError: If an argument is invalid, every variable is fixed, or the result would exceed 8 GB.
            NoExactAnswerError: If the exact representation of the posterior cannot be sampled.
        """
        return load_module("posterior methods").draw_samples(self, draws, seed, chains, names)

    def predict_rows(
        self,
        rows: "TableSource",  # noqa: UP037
        ask: Sequence[str] | str | None = None,
        quantiles: Sequence[float] = (),
    ) -> "pd.DataFrame":  # noqa: UP037
        """Compute the posterior predictive distribution of new rows of the data, without fitting again.

        Args:
            rows: A pandas or Dask DataFrame, a list of dicts or a file path, with a column for each covariate. A column
                of a predicted variable is carried through. A column of any other variable is evidence for its row,
                which costs one fit for each distinct row. New rows of a sequence continue it, in order.
            ask: The `per: row` variables to predict. Defaults to those that no other one reads, and those that the
                scenario asks for.
            quantiles: Levels of quantiles to add for each numeric variable. Each row's are computed separately.

        Returns:
            The columns of `rows` that are not evidence, and columns such as "y.mean", "y.sd", "y.q0.05" or "sick=yes".

        Raises:
            BayespplError: If no variable has `per: row`, a covariate is missing, or a cell or an argument is invalid.
            NoExactAnswerError: If a prediction has no exact method.
        """
        return load_module("posterior methods").predict_rows(self, rows, ask, quantiles)

    def _select_arrays(self, names: Sequence[str] | None) -> dict[str, Quantity]:
        scenario = self.scenario
        if names is None:
            tables = [f"{name}.p" for name, item in scenario.variables.items() if isinstance(item.cpd, DirichletCPD)]
            names = [*tables, *scenario.asking(None).query_keys]
        quantities = [
            Quantity(quantity.variable, is_table=quantity.is_table)
            for quantity in map(scenario.resolve_quantity, [names] if isinstance(names, str) else names)
        ]
        return {format_quantity_key(quantity): quantity for quantity in quantities}

    def __iter__(self) -> Iterator[str]:
        return iter(self.scenario.query_keys)

    def __len__(self) -> int:
        return len(self.scenario.query_keys)

    def __contains__(self, name: object) -> bool:
        return name in self.scenario.query_keys

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    @property
    def log_normalizer(self) -> float:
        """The log of the posterior's total mass before normalization. Unlike `log_evidence`, it always exists."""
        return self.log_evidence

    @property
    def evidence_probability(self) -> float | Fraction:
        """Probability of the evidence; a Fraction with `fractions=True`. Unlike `log_evidence`, it can underflow."""
        if names := self.scenario.improper_names:
            raise BayespplError(f"the evidence has no probability, since the prior of {names[0]} is improper")
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_evidence))

    def joint(self, *names: str) -> dict[tuple[str, ...], Any]:
        """Compute the joint posterior distribution of several variables.

        Args:
            *names: Distinct variables that have states.

        Returns:
            The probability of each tuple of states.

        Raises:
            BayespplError: If `names` is invalid, or the table has more than `MAX_JOINT_SIZE` entries.
            NoExactAnswerError: If the joint distribution is intractable.
        """
        states = [self.scenario.resolve_quantity(name).variable.states for name in names]
        if not names or not all(states) or len(set(names)) < len(names):
            raise BayespplError(
                f"joint: names must be different variables that have states, got: {format_name_list(names) or 'none'}"
            )
        if math.prod(map(len, states)) > MAX_JOINT_SIZE:
            raise BayespplError(
                f"joint: {format_name_list(names)} have more than {MAX_JOINT_SIZE:,} joint states; pass fewer names"
            )
        (table,) = self.joint_tables([names])
        if table is None:
            raise NoExactAnswerError(
                f"the joint distribution of {format_name_list(names)} is intractable; estimate it with `sample`"
            )
        return dict(zip(product(*states), table.ravel().tolist(), strict=True))

    def to_dict(self) -> dict[str, Any]:
        """Return the marginals as JSON data: Fractions as strings like "2/3", numeric marginals as mean and sd."""
        return {name: _convert_to_json(marginal) for name, marginal in self.items()}

    def is_always_defined(self, name: str) -> bool:
        """Return True if the model's structure shows that the parameters of the variable `name` are always valid."""
        return True

    def collect_undefined_probabilities(self) -> dict[str, float]:
        """Return the `undefined_probability` of each queried variable or element for which it is positive."""
        return {}

    def to_frame(self) -> "pd.DataFrame":  # noqa: UP037 (`inspect.signature` evaluates annotations)
        """Return one row for each state (`probability`) and for each numeric variable (`mean` and `sd`)."""
        import pandas as pd

        rows = [row for name, marginal in self.items() for row in self._iterate_frame_rows(name, marginal)]
        used_columns = {column for row in rows for column in row} or {"variable", "state", "probability"}
        columns = [column for column in ("variable", "state", "probability", "mean", "sd") if column in used_columns]
        return pd.DataFrame(rows, columns=columns)

    def _iterate_frame_rows(
        self, name: str, marginal: NumericMarginal | Mapping[str, Any]
    ) -> Iterator[dict[str, object]]:
        if not isinstance(marginal, Mapping):
            yield {"variable": name, "mean": marginal.mean, "sd": marginal.sd}
            return
        for key, value in marginal.items():
            if isinstance(value, int | float | Fraction):
                yield {"variable": name, "state": key, "probability": value}
            else:
                yield from self._iterate_frame_rows(
                    key if self.scenario.resolve_quantity(name).is_table else f"{name}[{key}]", value
                )


def format_fraction(value: Fraction) -> str:
    """Return `str(value)`, without Python's limit on the digits of an integer-to-string conversion."""
    numerator = f"{Decimal(value.numerator):f}"
    return numerator if value.denominator == 1 else f"{numerator}/{Decimal(value.denominator):f}"


def _convert_to_json(value: float | Fraction | NumericMarginal | Mapping[str, Any]) -> object:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, Fraction):
        return format_fraction(value)
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    undefined = {"undefined_probability": value.undefined_probability} if value.undefined_probability else {}
    return {"mean": value.mean, "sd": value.sd, **undefined}
