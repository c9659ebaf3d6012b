"""Exact inference in discrete Bayesian networks by variable elimination."""

from bayesppl.exact.discrete.updater import DiscreteUpdater

__all__ = ["DiscreteUpdater"]
