"""nutpie and NumPyro behind one modelling interface, each timed apart from its compilation."""

import gc
import time

import numpy as np

CHAIN_COUNT = 4


def start_timer():
    """Return the CPU time after a garbage collection, so that no sampler pays for the objects of its imports."""
    gc.collect()
    return time.process_time()


class PymcBackend:
    def __init__(self):
        import pymc
        import pytensor

        self.pm, self.math, self._scan = pymc, pytensor.tensor, pytensor.scan
        self.add_half_normal, self.add_gamma, self.add_beta = pymc.HalfNormal, pymc.Gamma, pymc.Beta

    def add_normal(self, name, mean, scale, size=None):
        return self.pm.Normal(name, mean, scale, shape=size)

    def add_factor(self, log_density):
        self.pm.Potential("y", log_density)

    def observe_normal(self, mean, scale, y):
        self.pm.Normal("y", mean, scale, observed=y)

    def observe_student(self, nu, mean, scale, y):
        self.pm.StudentT("y", nu=nu, mu=mean, sigma=scale, observed=y)

    def observe_bernoulli(self, logit, y):
        self.pm.Bernoulli("y", logit_p=logit, observed=y)

    def observe_poisson(self, mean, y):
        self.pm.Poisson("y", mean, observed=y)

    def observe_gamma(self, alpha, beta, y):
        self.pm.Gamma("y", alpha, beta, observed=y)

    def observe_negative_binomial(self, mean, alpha, y):
        self.pm.NegativeBinomial("y", mu=mean, alpha=alpha, observed=y)

    def run_scan(self, step, sequences, initial, parameters):
        outputs = [self.math.constant(initial, dtype="float64"), None]
        return self._scan(step, list(sequences), outputs, list(parameters), return_updates=False)[1]


class NumpyroBackend:
    def __init__(self):
        import jax
        import numpyro

        self._sample, self._factor, self._families = numpyro.sample, numpyro.factor, numpyro.distributions
        self.math, self._scan = jax.numpy, jax.lax.scan

    def add_normal(self, name, mean, scale, size=None):
        return self._sample(name, self._families.Normal(mean, scale).expand((size,) if size else ()))

    def add_half_normal(self, name, scale):
        return self._sample(name, self._families.HalfNormal(scale))

    def add_gamma(self, name, alpha, beta):
        return self._sample(name, self._families.Gamma(alpha, beta))

    def add_beta(self, name, alpha, beta):
        return self._sample(name, self._families.Beta(alpha, beta))

    def add_factor(self, log_density):
        self._factor("y", log_density)

    def observe_normal(self, mean, scale, y):
        self._sample("y", self._families.Normal(mean, scale), obs=y)

    def observe_student(self, nu, mean, scale, y):
        self._sample("y", self._families.StudentT(nu, mean, scale), obs=y)

    def observe_bernoulli(self, logit, y):
        self._sample("y", self._families.Bernoulli(logits=logit), obs=y)

    def observe_poisson(self, mean, y):
        self._sample("y", self._families.Poisson(mean), obs=y)

    def observe_gamma(self, alpha, beta, y):
        self._sample("y", self._families.Gamma(alpha, beta), obs=y)

    def observe_negative_binomial(self, mean, alpha, y):
        self._sample("y", self._families.NegativeBinomial2(mean, alpha), obs=y)

    def run_scan(self, step, sequences, initial, parameters):
        return self._scan(lambda state, row: step(*row, state, *parameters), initial, sequences)[1]


def run_nutpie(model, draw_count, seed):
    """Return the draws by name, with axes (chain, draw, ...), and the CPU seconds of compilation and of sampling."""
    import nutpie

    backend, start = PymcBackend(), start_timer()
    with backend.pm.Model() as pymc_model:
        values = model.build_peer(backend)
        for name, value in values.items():
            if name not in pymc_model.named_vars:
                backend.pm.Deterministic(name, value)
    compiled_model = nutpie.compile_pymc_model(pymc_model)
    compilation_seconds, start = time.process_time() - start, start_timer()
    trace = nutpie.sample(compiled_model, draws=draw_count, chains=CHAIN_COUNT, cores=1, seed=seed, progress_bar=False)
    seconds = time.process_time() - start
    return {name: trace.posterior[name].values for name in values}, compilation_seconds, seconds


def run_numpyro(model, draw_count, seed):
    """Like `run_nutpie`. Warmup and sampling are compiled ahead of time as one function, in 64 bits."""
    import jax
    import numpyro

    numpyro.enable_x64()
    backend, start = NumpyroBackend(), start_timer()

    def define_model():
        for name, value in model.build_peer(backend).items():
            numpyro.deterministic(f"value of {name}", value)

    def run_chain(key):
        # From the default uniform start, a chain of a mixture can stay in the mode with swapped labels.
        kernel = numpyro.infer.NUTS(define_model, init_strategy=numpyro.infer.init_to_median)
        sampler = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=draw_count, progress_bar=False)
        sampler.run(key)
        return {name.split()[-1]: draws for name, draws in sampler.get_samples().items() if " " in name}

    keys = jax.random.split(jax.random.key(seed), CHAIN_COUNT)
    compiled_chain = jax.jit(run_chain).lower(keys[0]).compile()
    compilation_seconds, start = time.process_time() - start, start_timer()
    chains = [jax.block_until_ready(compiled_chain(key)) for key in keys]
    seconds = time.process_time() - start
    return {name: np.array([chain[name] for chain in chains]) for name in chains[0]}, compilation_seconds, seconds


PEERS = {"nutpie": run_nutpie, "numpyro": run_numpyro}
