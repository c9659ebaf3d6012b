"""The bundled models, each compared with an independently derived reference value."""

from fractions import Fraction
from math import comb

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesppl as bp

LEVELS = np.array([0.001, 0.3, 0.999])


def approx_absolute(expected):
    return pytest.approx(expected, abs=1e-7)


def test_coin_matches_rule_of_succession():
    posterior = bp.solve(bp.example("coin_beta"), fractions=True)
    assert posterior["flip"]["heads"] == Fraction(601, 1002)
    assert posterior.evidence_probability == Fraction(1, 1001 * comb(1000, 600))
    assert posterior["bias"].quantile(LEVELS) == approx_absolute(stats.beta(601, 401).ppf(LEVELS))
    assert posterior.updates == (("bias", "Beta", {"alpha": 1, "beta": 1}, {"alpha": 601, "beta": 401}),)
    assert (posterior.method, posterior.error) == ("closed form: conjugate Beta for bias", 0)
    assert bp.solve(bp.example("coin_beta"))["flip"]["heads"] == approx_absolute(601 / 1002)


def test_ab_test_matches_finite_beta_sum():
    posterior, k = bp.solve(bp.example("ab_test")), np.arange(58)
    terms = special.betaln(43 + k, 959 + 944) - np.log(944 + k) - special.betaln(1 + k, 944) - special.betaln(43, 959)
    assert posterior["b_wins"]["yes"] == approx_absolute(np.exp(terms).sum())
    a, b = stats.beta(43, 959), stats.beta(58, 944)
    lift = posterior["lift"]
    assert (lift.mean, lift.sd) == approx_absolute((b.mean() - a.mean(), np.hypot(a.std(), b.std())))
    x = np.linspace(0, 0.15, 1001)
    assert [np.trapezoid(a.pdf(x) * b.cdf(x + threshold), x) for threshold in lift.quantile(LEVELS)] == approx_absolute(
        LEVELS
    )
    assert lift.density(0.01) == pytest.approx(np.trapezoid(a.pdf(x) * b.pdf(x + 0.01), x), rel=1e-6)


def test_sensor_fault_matches_three_bivariate_normals():
    posterior, readings = bp.solve(bp.example("sensor_fault")), np.array([20.4, 22.1])
    joint, means = [], []
    for prior, drift, noise in ((0.9, 0, 0.5), (0.06, 2, 0.5), (0.04, 0, 3)):
        covariance, center = 4 + np.diag([0.25, noise**2]), np.array([20, 20 + drift])
        joint.append(prior * stats.multivariate_normal(center, covariance).pdf(readings))
        means.append(20 + 4 * np.linalg.solve(covariance, readings - center).sum())
    assert list(posterior["sensor"].values()) == approx_absolute(np.array(joint) / sum(joint))
    assert posterior["temperature"].mean == approx_absolute(np.average(means, weights=joint))
    assert posterior.log_evidence == approx_absolute(np.log(sum(joint)))


def test_linear_regression_matches_integral_over_noise():
    posterior = bp.solve(bp.example("linear_regression"))
    lengths = np.array([10.3, 11.1, 13.4, 14.2, 16.5, 17.1, 19.4, 20.0, 22.6, 23.3])
    design, prior, new_row = np.column_stack([np.ones(10), np.arange(10)]), np.diag([400.0, 25.0]), np.array([1, 12])

    def compute_integrand(noise):
        covariance = design @ prior @ design.T + noise**2 * np.eye(10)
        gain = np.linalg.solve(covariance, design @ prior).T
        mean, variance = gain @ lengths, new_row @ (prior - gain @ design @ prior) @ new_row
        cdf_value = special.ndtr((29 - new_row @ mean) / np.sqrt(variance + noise**2))
        weight = stats.halfnorm.pdf(noise, scale=2) * stats.multivariate_normal.pdf(lengths, cov=covariance)
        return weight * np.array([1, *mean, noise, cdf_value])

    total, *sums = integrate.quad_vec(compute_integrand, 0.05, 15, epsrel=1e-10, epsabs=0)[0]
    actual = [*(posterior[name].mean for name in ("intercept", "slope", "noise")), posterior["length[10]"].cdf(29)]
    assert actual == approx_absolute(np.array(sums) / total)
    assert posterior.log_evidence == approx_absolute(np.log(total))


def test_logistic_regression_matches_dense_grid():
    posterior = bp.solve(bp.example("logistic_regression"))
    hours = [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5.5, 6, 7]
    signs = [-1, -1, -1, 1, -1, -1, 1, 1, -1, 1, 1, 1]
    a, b = np.meshgrid(np.arange(-16, 10, 0.1), np.arange(-3, 5, 0.025))
    weights = stats.norm.pdf(a, 0, 3) * stats.norm.pdf(b) * 0.1 * 0.025
    for hour, sign in zip(hours, signs, strict=True):
        weights *= special.expit(sign * (a + b * hour))
    actual = [posterior["intercept"].mean, posterior["slope"].mean, posterior["passed[12]"]["yes"]]
    assert actual == approx_absolute(
        [np.average(values, weights=weights) for values in (a, b, special.expit(a + 5 * b))]
    )
    assert posterior.log_evidence == approx_absolute(np.log(weights.sum()))


def test_change_point_matches_sum_of_gamma_integrals():
    posterior = bp.solve(bp.example("change_point"))
    counts = np.array([5, 3, 6, 4, 7, 4, 5, 3, 6, 4, 2, 3, 1, 2, 0, 1, 2, 1, 0, 2])
    years, cumulative_counts = np.arange(1, 20), np.cumsum(counts)[:-1]
    gamma_parameters = [(2 + cumulative_counts, 0.5 + years), (2 + counts.sum() - cumulative_counts, 20.5 - years)]
    weights = np.prod([0.25 * special.gamma(a) / b**a for a, b in gamma_parameters], axis=0) / 19
    assert posterior["change"].density(2001 + years) == approx_absolute(weights / weights.sum())
    assert [posterior["early"].mean, posterior["late"].mean] == approx_absolute(
        [np.average(a / b, weights=weights) for a, b in gamma_parameters]
    )
    assert posterior.log_evidence == approx_absolute(np.log(weights.sum() / special.factorial(counts).prod()))
    assert posterior.error == 0


def test_umbrella_matches_published_value():
    assert bp.solve(bp.example("umbrella"), fractions=True)["weather[0]"]["rain"] == Fraction(621, 703)
    assert bp.solve(bp.example("umbrella"))["weather"][0]["rain"] == approx_absolute(621 / 703)


def test_eight_schools_matches_integral_over_tau():
    posterior = bp.solve(bp.example("eight_schools"))
    y, se = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def compute_integrand(tau):
        covariance = 25 + np.diag(se**2 + tau**2)
        precision_times_y = np.linalg.solve(covariance, y)
        weight = (
            np.exp(-y @ precision_times_y / 2)
            / np.sqrt(np.linalg.det(2 * np.pi * covariance))
            * 10
            / np.pi
            / (25 + tau**2)
        )
        return weight * np.array(
            [1, 25 * precision_times_y.sum(), tau, tau < 1, y[0] - se[0] ** 2 * precision_times_y[0]]
        )

    total, *sums = integrate.quad_vec(compute_integrand, 0, 5000, epsrel=1e-11, epsabs=0, points=[1])[0]
    actual = [posterior["mu"].mean, posterior["tau"].mean, posterior["tau"].cdf(1), posterior["theta"]["A"].mean]
    assert actual == approx_absolute(np.array(sums) / total)
    assert posterior.log_evidence == approx_absolute(np.log(total))
    assert [*actual[:3], posterior.log_evidence] == pytest.approx([4.39682, 3.59771, 0.19990, -31.31135], abs=5e-6)
    assert posterior.method == "quadrature over tau; linear Gaussian for mu, theta"
    assert 0 < posterior.error < 1e-9
