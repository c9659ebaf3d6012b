"""Small specs that together cover every CPD type, evidence type and plate layout."""

from bayesppl.formats.spec_yaml import parse_yaml
from bayesppl.spec.scenario import Scenario


def parse_scenario(text):
    return Scenario.from_dict(parse_yaml(text, "test.yaml"))


SPECS = {
    "mixture": """
data: [{y: -1.2}, {y: 2.5}, {y: ""}, {y: 0.3, z: b}]
variables:
  m: {dist: "Normal(mu=2, sigma=1)"}
  s: {dist: "HalfNormal(sigma=2)"}
  z: {per: row, states: [a, b], dirichlet: 2}
  y: {per: row, given: z, dist: {a: "Normal(mu=-1, sigma=s)", b: "Normal(mu=m, sigma=s)"}}
""",
    "hidden chain": """
data: [{y: 0, x: 1}, {y: 3, x: 0, z: hi}, {y: 4, x: -1}, {y: 1, x: 2}]
variables:
  stay: {dist: "Beta(alpha=4, beta=2)"}
  rate: {dist: "Gamma(alpha=3, beta=1)"}
  z:
    per: row
    states: [lo, hi]
    given: previous z
    first: {lo: 0.3}
    p: {lo: {lo: stay}, hi: {hi: logistic(stay + x)}}
  y: {per: row, given: z, dist: {lo: "Poisson(mu=1)", hi: "Poisson(mu=rate)"}}
""",
    "chain of one row": """
data: [{e: y}]
variables:
  r: {dist: "Beta(alpha=1, beta=1)"}
  a: {per: row, states: [y, n], given: previous a, first: {y: r}, p: {else: {y: 0.5}}}
  b: {states: [y, n], p: {y: 0.2}}
  e: {per: row, states: [y, n], noisy_or: {causes: {a: 0.9, b: 0.5}}}
""",
    "coupled chains": """
data: [{b: on}, {b: ""}, {b: off}]
variables:
  q: {dist: "Uniform(lower=0.2, upper=0.9)"}
  a: {per: row, states: [on, off], given: previous b, first: {on: 0.4}, p: {on: {on: q}, off: {on: 0.1}}}
  b: {per: row, states: [on, off], given: a, p: {on: {on: 0.7}, off: {on: 0.2}}}
""",
    "two change points": """
data: [{y: 1}, {y: 0}, {y: 2}, {y: 6}, {y: 7}, {y: 5}, {y: 3}, {y: 2}, {y: 3}]
variables:
  rise: {dist: "DiscreteUniform(lower=0, upper=8)"}
  fall: {dist: "DiscreteUniform(lower=2, upper=11)"}
  peak: {dist: "Exponential(lam=0.3)"}
  y: {per: row, dist: "Poisson(mu=where(row < rise, 1, where(fall >= row, peak, 2.5)))"}
""",
    "window": """
data: [{y: 1}, {y: 0}, {y: 5}, {y: 6}, {y: 1}]
variables:
  start: {dist: "DiscreteUniform(lower=-2, upper=6)"}
  peak: {dist: "LogNormal(mu=1, sigma=0.5)"}
  y: {per: row, dist: "Poisson(mu=where(row > start and row <= start + 2, peak, 1))"}
""",
    "groups": """
data: [{g: n, x: 1, k: u, y: 1}, {g: s, x: 2, k: v, y: 0}, {g: n, x: -1, k: v, y: 1}]
variables:
  tau: {dist: "HalfCauchy(beta=1)"}
  kind: {per: g, p: {odd: 0.3, even: 0.7}}
  effect: {per: g, dist: 'StudentT(nu=4, mu=where(kind == "odd", 1, 0), sigma=tau)'}
  y: {per: row, given: k, dist: {u: "Bernoulli(logit_p=effect + x)", v: "Bernoulli(p=logistic(effect * x))"}}
""",
    "mixed families": """
variables:
  z: {p: {a: 0.5, b: 0.3, c: 0.2}}
  s: {dist: "Normal(mu=1, sigma=1)"}
  x: {given: z, dist: {a: "Exponential(lam=2)", b: "Weibull(alpha=2, beta=abs(s))", c: "Gamma(alpha=3, beta=1)"}}
  y: {given: z, dist: {a: "Laplace(mu=x, b=1)", else: "Normal(mu=x, sigma=2)"}}
observe: {y: 1.5}
""",
    "censored": """
data: [{t: 1.5}, {t: ">2"}, {t: "<0.5"}, {t: ""}]
variables:
  rate: {dist: "Gamma(alpha=2, beta=1)"}
  t: {per: row, dist: "Exponential(lam=rate)"}
  n: {dist: "Poisson(mu=3 * rate)"}
  u: {dist: "Normal(mu=rate, sigma=1)"}
observe: {n: {at_least: 2, at_most: 9}, u: {above: 3, below: 4}}
""",
    "repeats": """
variables:
  m: {dist: "Normal(mu=0, sigma=3)"}
  few: {dist: "Normal(mu=m, sigma=2)"}
  many: {dist: "Poisson(mu=exp(m))"}
  flip: {states: [h, t], p: {h: logistic(m)}}
  big: {is: m > -1}
observe:
  few: {repeated: [0.5, 0.5, 1.5]}
  many: {repeated: {0: 600, 1: 500, 3: 10}}
  flip: {repeated: {h: 3, t: 5}}
  big: {likelihood: {yes: 3, no: 1}}
""",
    "random walk": """
data: [{y: ""}, {y: 0.4}, {y: ""}, {y: 1.1}, {y: ""}]
variables:
  step: {dist: "InverseGamma(alpha=3, beta=2)"}
  y: {per: row, first: "Normal(mu=0, sigma=2)", dist: "Normal(mu=0.8 * previous(y), sigma=step)"}
""",
    "running total": """
data: [{y: 0.1}, {y: 1}, {y: 3}]
variables:
  x: {per: row, dist: "Normal(mu=0, sigma=1)"}
  total: {per: row, first: x, is: previous(total) + x}
  y: {per: row, dist: "Normal(mu=total, sigma=1)"}
""",
    "incomplete cases": """
cases: [{a: t, b: t, count: 3}, {a: "", b: f, count: 2}, {a: f, b: "", count: 1}]
variables:
  a: {states: [t, f], dirichlet: 1}
  b: {states: [t, f], given: a, dirichlet: 2}
observe: {b: t}
""",
    "noisy-or and do": """
variables:
  r: {dist: "Beta(alpha=2, beta=2)"}
  a: {states: [y, n], p: {y: r}}
  b: {states: [y, n], p: {y: 0.3}}
  c: {states: [y, n], p: {y: 0.5}}
  k: {dist: "Binomial(n=2, p=r)"}
  w: {given: k, p: {0: {u: 0.1, v: 0.9}, else: {u: 0.6, v: 0.4}}}
  e: {states: [y, n], noisy_or: {causes: {a: 1, b: 0.5, c: 0.2}, leak: 0.1}}
observe: {e: y, w: {one_of: [u]}, k: {one_of: [0, 2]}}
do: {c: y}
""",
}

# Each parameterization, values for its parameters, and the equivalent SciPy distribution.
PARAMETERIZATIONS = [
    ("Normal(mu={}, sigma={})", (1, 2), ("norm", 1, 2)),
    ("Normal(mu={}, tau={})", (1, 4), ("norm", 1, 0.5)),
    ("HalfNormal(sigma={})", (2,), ("halfnorm", 0, 2)),
    ("HalfNormal(tau={})", (4,), ("halfnorm", 0, 0.5)),
    ("LogNormal(mu={}, sigma={})", (0, 0.5), ("lognorm", 0.5)),
    ("LogNormal(mu={}, tau={})", (0, 4), ("lognorm", 0.5)),
    ("StudentT(nu={}, mu={}, sigma={})", (3, 1, 2), ("t", 3, 1, 2)),
    ("StudentT(nu={}, mu={}, lam={})", (3, 1, 4), ("t", 3, 1, 0.5)),
    ("HalfStudentT(nu={}, sigma={})", (1, 2), ("halfcauchy", 0, 2)),
    ("Cauchy(alpha={}, beta={})", (1, 2), ("cauchy", 1, 2)),
    ("HalfCauchy(beta={})", (2,), ("halfcauchy", 0, 2)),
    ("Laplace(mu={}, b={})", (1, 2), ("laplace", 1, 2)),
    ("Logistic(mu={}, s={})", (1, 2), ("logistic", 1, 2)),
    ("Exponential(lam={})", (4,), ("expon", 0, 0.25)),
    ("Exponential(scale={})", (4,), ("expon", 0, 4)),
    ("Gamma(alpha={}, beta={})", (3, 2), ("gamma", 3, 0, 0.5)),
    ("Gamma(mu={}, sigma={})", (2, 1), ("gamma", 4, 0, 0.5)),
    ("InverseGamma(alpha={}, beta={})", (3, 2), ("invgamma", 3, 0, 2)),
    ("InverseGamma(mu={}, sigma={})", (2, 1), ("invgamma", 6, 0, 10)),
    ("Weibull(alpha={}, beta={})", (1.5, 2), ("weibull_min", 1.5, 0, 2)),
    ("Pareto(alpha={}, m={})", (3, 2), ("pareto", 3, 0, 2)),
    ("Beta(alpha={}, beta={})", (2, 3), ("beta", 2, 3)),
    ("Beta(mu={}, sigma={})", (0.4, 0.2), ("beta", 2, 3)),
    ("Beta(mu={}, nu={})", (0.4, 5), ("beta", 2, 3)),
    ("Uniform(lower={}, upper={})", (1, 4), ("uniform", 1, 3)),
    ("Bernoulli(p={})", (0.3,), ("bernoulli", 0.3)),
    ("Bernoulli(logit_p={})", (0,), ("bernoulli", 0.5)),
    ("Binomial(n=7, p={})", (0.3,), ("binom", 7, 0.3)),
    ("Binomial(n=7, logit_p={})", (0,), ("binom", 7, 0.5)),
    ("BetaBinomial(n=7, alpha={}, beta={})", (2, 3), ("betabinom", 7, 2, 3)),
    ("Poisson(mu={})", (4,), ("poisson", 4)),
    ("NegativeBinomial(mu={}, alpha={})", (6, 2), ("nbinom", 2, 0.25)),
    ("NegativeBinomial(p={}, n={})", (0.25, 2), ("nbinom", 2, 0.25)),
    ("Geometric(p={})", (0.3,), ("geom", 0.3)),
    ("DiscreteUniform(lower={}, upper={})", (2, 6), ("randint", 2, 7)),
]
