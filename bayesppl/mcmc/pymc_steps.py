"""Resumable chains of PyMC step methods, driven one draw at a time."""

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.libraries import pm
from bayesppl.mcmc.names import STATISTIC_PREFIX
from bayesppl.mcmc.tracing.batch import DrawBatch
from bayesppl.utils.progress import check_deadline

type Point = dict[str, np.ndarray]

TUNING_DRAWS = 1_000
# The statistics of `pm.NUTS` that are kept, with their names in ArviZ data.
NUTS_STATISTICS = {
    **{"diverging": "diverging", "energy": "energy", "energy_error": "energy_error", "step_size": "step_size"},
    **{"model_logp": "lp", "mean_tree_accept": "acceptance_rate", "depth": "tree_depth", "tree_size": "n_steps"},
    "reached_max_treedepth": "reached_max_treedepth",
}


class StepMethodChains:
    """PyMC's default step methods, which are assigned, initialized and tuned as in `pm.sample`.

    Args:
        model: The model to sample.
        chain_count: Number of chains. They share one compiled step, whose state is swapped between them.
        seed: Seed from which each chain's generator is spawned.
        gibbs_step: A BlockGibbs for some of the variables, or None to use PyMC's step methods for all.

    Raises:
        BayespplError: If `gibbs_step` is None and PyMC's initial point has probability zero.
    """

    is_independent = False

    def __init__(
        self,
        model: pm.Model,
        chain_count: int,
        seed: np.random.SeedSequence,
        gibbs_step: pm.step_methods.BlockedStep | None = None,
    ) -> None:
        self._model = model
        rngs = np.random.default_rng(seed).spawn(chain_count)
        with model:
            self._points, self._step = _initialize_steps(model, [int(rng.integers(2**30)) for rng in rngs], gibbs_step)
        names = dict.fromkeys(type(method).__name__ for method in self._step.methods if method is not gibbs_step)
        self.description = f"PyMC's {' and '.join(names)}" + (", alternating with BlockGibbs" if gibbs_step else "")
        untuned_state = self._step.sampling_state
        self._states = []
        for chain, rng in enumerate(rngs):
            self._step.sampling_state = untuned_state
            self._tune_chain(chain, rng)
            self._states.append(self._step.sampling_state)

    def draw_samples(self, draw_count: int) -> dict[str, np.ndarray]:
        """Return the next draws by variable name, with axes (chain, draw, *shape), and the statistics of NUTS."""
        points, nuts_statistics = [], []
        for chain, state in enumerate(self._states):
            self._step.sampling_state = state
            for _ in range(draw_count):
                nuts_statistics += [stats for stats in self._run_step(chain) if "energy" in stats][:1]
                points.append(self._points[chain])
            self._states[chain] = self._step.sampling_state
        batch, shape = _build_draw_batch(self._model, points), (len(self._states), draw_count)
        draws = {rv.name: batch[rv].reshape(shape + batch[rv].shape[1:]) for rv in self._model.free_RVs}
        return draws | {
            STATISTIC_PREFIX + name: np.reshape([stats[key] for stats in nuts_statistics], shape)
            for key, name in NUTS_STATISTICS.items()
            # A compound step drops `model_logp` from the statistics of all but its last step method.
            if nuts_statistics and key in nuts_statistics[0]
        }

    def _run_step(self, chain: int) -> list[dict[str, object]]:
        check_deadline()
        self._points[chain], stats = self._step.step(self._points[chain])
        return stats

    def _tune_chain(self, chain: int, rng: np.random.Generator) -> None:
        self._step.setup_chain(rng, TUNING_DRAWS, TUNING_DRAWS)
        self._step.reset_tuning()
        for _ in range(TUNING_DRAWS):
            self._run_step(chain)
        self._step.stop_tuning()


def _build_draw_batch(model: pm.Model, points: list[Point]) -> DrawBatch:
    """Return the free variables in constrained space, given `points` in PyMC's transformed space."""
    batch = DrawBatch(model, {}, len(points))
    for rv in model.free_RVs:
        value, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
        batch.set_value(value, np.array([point[value.name] for point in points], dtype=value.dtype))
        batch.set_value(rv, batch[transform.backward(value, *rv.owner.inputs) if transform else value])
    return batch


def _compute_log_probability(model: pm.Model, point: Point) -> float:
    try:
        return _build_draw_batch(model, [point]).compute_log_probability()[0]
    except UnsupportedGraphError, NotImplementedError:  # PyMC derives some log densities by graph rewrites.
        return model.compile_logp()(point)


def _initialize_steps(
    model: pm.Model, seeds: list[int], gibbs_step: pm.step_methods.BlockedStep | None
) -> tuple[list[Point], pm.CompoundStep]:
    """Return one initial point per seed, and a compound step over all free variables."""
    point, custom_steps = model.initial_point(seeds[0]), [gibbs_step] if gibbs_step else []
    if not gibbs_step and not np.isfinite(_compute_log_probability(model, point)):
        raise BayespplError(
            "--sampler pymc: PyMC's default initial point has probability zero under the evidence; "
            "use the default sampler, which searches for a feasible initial point"
        )
    _, assignments = pm.sampling.mcmc.assign_step_methods(model, custom_steps or None, methods=pm.STEP_METHODS)
    if not gibbs_step and list(assignments) == [pm.NUTS]:
        points, nuts = pm.init_nuts(chains=len(seeds), model=model, random_seed=seeds, progressbar=False)
        return points, pm.CompoundStep([nuts])
    steps = pm.sampling.mcmc.instantiate_steppers(model, custom_steps, assignments, initial_point=point)
    return [point] * len(seeds), pm.CompoundStep(steps if isinstance(steps, list) else [steps])
