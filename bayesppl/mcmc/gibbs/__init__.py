"""Blocked Gibbs sampling of a PyMC model's finite discrete variables, using only the model's log-probability."""
