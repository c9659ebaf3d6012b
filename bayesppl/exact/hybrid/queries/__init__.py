"""Posterior queries: marginals, joints, pushforward distributions, marginal MAP and rational results."""
