"""Six posteriors of posteriordb that no spec can express. Each function fills the current model from a data set."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def build_covariance(data):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    return (alpha**2 * pm.gp.cov.ExpQuad(1, rho))(np.array(data["x"], float)[:, None])


def define_gp_regr(data):
    covariance = build_covariance(data) + pm.HalfNormal("sigma", 1) * np.eye(data["N"])
    pm.MvNormal("y", np.zeros(data["N"]), covariance, observed=data["y"])


def define_gp_pois_regr(data):
    factor = pt.linalg.cholesky(build_covariance(data) + 1e-10 * np.eye(data["N"]))
    f = pm.Deterministic("f", factor @ pm.Normal("f_tilde", shape=data["N"]))
    pm.Poisson("k", pt.exp(f), observed=data["k"])


def add_forward_algorithm(data, is_positive, compute_emission_logp):
    transitions = pt.stack([pm.Dirichlet(f"theta{k + 1}", row) for k, row in enumerate(data["alpha"])])
    ordered = pm.distributions.transforms.Ordered(positive=is_positive)
    phi, lam = (pm.Normal(name, [0, 3], 1, transform=ordered, initval=[1, 2]) for name in ("phi", "lambda"))
    emissions = compute_emission_logp(np.array(data["u"])[:, None], phi, np.array(data["v"])[:, None], lam)
    log_forward = pytensor.scan(
        lambda emission, previous, log_rows: (
            emission + pt.logaddexp(previous[0] + log_rows[0], previous[1] + log_rows[1])
        ),
        sequences=[emissions[1:]],
        outputs_info=[emissions[0]],
        non_sequences=[pt.log(transitions)],
        return_updates=False,
    )
    pm.Potential("likelihood", pt.logsumexp(log_forward[-1]))


def define_hmm_drive_0(data):
    add_forward_algorithm(data, True, lambda u, phi, v, lam: pt.log(phi * lam) - phi * u - lam * v)


def define_hmm_drive_1(data):
    add_forward_algorithm(
        data, False, lambda u, phi, v, lam: -(((u - phi) / data["tau"]) ** 2 + ((v - lam) / data["rho"]) ** 2) / 2
    )


def integrate_runge_kutta(compute_slope, initial, parameters, times, substep_count):
    """Return the solution at `times`, which are multiples of the first, by the classical fourth-order method."""
    h = np.float64(times[0] / substep_count)

    def take_step(t, y, *arguments):
        k1 = compute_slope(t, y, *arguments)
        k2 = compute_slope(t + h / 2, y + h / 2 * k1, *arguments)
        k3 = compute_slope(t + h / 2, y + h / 2 * k2, *arguments)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + compute_slope(t + h, y + h * k3, *arguments))

    starts = pt.as_tensor(h * np.arange(substep_count * len(times)))
    path = pytensor.scan(take_step, [starts], [initial], parameters, return_updates=False)
    return path[substep_count - 1 :: substep_count]


def define_one_comp_mm_elim_abs(data):
    def compute_slope(t, y, k_a, k_m, v_m):
        return (pt.exp(-k_a * t) * data["D"] * k_a - v_m * y / (k_m + y)) / data["V"]

    *parameters, sigma = (pm.HalfCauchy(name, 1) for name in ("k_a", "K_m", "V_m", "sigma"))
    concentration = integrate_runge_kutta(compute_slope, pt.zeros(()), parameters, data["times"], 4)
    pm.LogNormal("C_hat", pt.log(concentration), sigma, observed=data["C_hat"])


def define_lotka_volterra(data):
    def compute_log_slope(t, log_z, growth, interaction):
        return growth + interaction * pt.exp(log_z[::-1])

    theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
    log_initial, sigma = pt.log(pm.LogNormal("z_init", np.log(10), 1, shape=2)), pm.LogNormal("sigma", -1, 1, shape=2)
    parameters = [theta[::2] * [1, -1], theta[1::2] * [-1, 1]]
    log_z = integrate_runge_kutta(compute_log_slope, log_initial, parameters, data["ts"], 4)
    pm.LogNormal("y_init", log_initial, sigma, observed=data["y_init"])
    pm.LogNormal("y", log_z, sigma, observed=data["y"])


# By posteriordb's name, which is that of the data set and that of the model.
POSTERIORS = {
    "gp_pois_regr-gp_regr": define_gp_regr,
    "gp_pois_regr-gp_pois_regr": define_gp_pois_regr,
    "bball_drive_event_0-hmm_drive_0": define_hmm_drive_0,
    "bball_drive_event_1-hmm_drive_1": define_hmm_drive_1,
    "one_comp_mm_elim_abs-one_comp_mm_elim_abs": define_one_comp_mm_elim_abs,
    "hudson_lynx_hare-lotka_volterra": define_lotka_volterra,
}
