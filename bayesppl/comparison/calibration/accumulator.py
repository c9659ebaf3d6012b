"""The running totals of a calibration's replicates."""

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.calibration.ranks import BIN_COUNT, INTERVAL_BINS, analyze_coverage
from bayesppl.comparison.calibration.replicates import ReplicateResult
from bayesppl.comparison.calibration.report import QuantityCalibration
from bayesppl.errors import BayespplError, format_name_list

# A chain that has explored only part of its target can still show this effective sample size.
MAX_UNRELIABLE_ESS = 10


class RankAccumulator:
    """Rank histograms and effective sample sizes of the quantities `keys`, in memory independent of the replicates.

    Attributes:
        keys: The test quantities.
        replicate_count: The number of replicates so far.
        divergence_count: The number of divergences so far, or None if the sampler records none.
        notes: The first replicate's notes.
    """

    def __init__(self, keys: tuple[str, ...], notes: list[str]) -> None:
        self.keys, self.notes, self.replicate_count = keys, notes, 0
        self.divergence_count: int | None = None
        self._histograms = np.zeros((len(keys), BIN_COUNT), np.int64)
        self._inverse_ess_sums, self._allowance_sums, self._ess_counts = np.zeros((3, len(keys)))

    def add_replicate(self, result: ReplicateResult) -> None:
        """Add a replicate, which must have the same quantities as the others."""
        if result.keys != self.keys:
            differing_keys = sorted(set(result.keys) ^ set(self.keys))
            raise BayespplError(
                f"sampler: its draws determine {format_name_list(differing_keys)} in only some replicates; "
                "return the same variables from every call"
            )
        self._histograms[np.arange(len(self.keys)), (result.ranks * BIN_COUNT).astype(int)] += 1
        self._inverse_ess_sums += np.nan_to_num(1 / result.ess)
        self._allowance_sums += np.where(result.ess <= MAX_UNRELIABLE_ESS, 1.0, np.nan_to_num(1 / result.ess))
        self._ess_counts += ~np.isnan(result.ess)
        self.replicate_count += 1
        if result.divergence_count is not None:
            self.divergence_count = (self.divergence_count or 0) + result.divergence_count

    @property
    def inverse_ess(self) -> FloatArray:
        """The mean of 1 / ESS of each quantity, over the replicates in which its draws vary."""
        return self._inverse_ess_sums / np.maximum(self._ess_counts, 1)

    @property
    def allowances(self) -> FloatArray:
        """The error in coverage that autocorrelation may cause: `inverse_ess`, with 1 for each unreliable ESS.

        A rank has the variance t (1 - t) / ESS about the true quantile level t. To first order, that changes the
        probability of a rank below t by (1 - 2 t) / (2 ESS), and the coverage of any interval by less than 1 / ESS.
        """
        return self._allowance_sums / np.maximum(self._ess_counts, 1)

    def summarize_quantities(self) -> dict[str, QuantityCalibration]:
        """Run the tests, and return the quantities in decreasing order of significance."""
        analysis, inverse_ess = analyze_coverage(self._histograms, self.allowances), self.inverse_ess
        scores = analysis.z_scores + np.ptp(analysis.z_scores) * analysis.disagrees
        quantities = {}
        for index in np.argsort(-scores.max(axis=1), kind="stable").tolist():
            worst = scores[index].argmax()
            lower, upper = (INTERVAL_BINS[worst] / BIN_COUNT).tolist()
            quantities[self.keys[index]] = QuantityCalibration(
                histogram=tuple(self._histograms[index].tolist()),
                interval=(lower, upper),
                coverage=float(analysis.coverage[index, worst]),
                within=float(analysis.bounds[index].max()),
                ess=float(1 / inverse_ess[index]) if inverse_ess[index] else None,
                disagrees=bool(analysis.disagrees[index].any()),
            )
        return quantities
