"""Approximate inference: the PyMC model of a scenario, and the MCMC samplers that run on it."""
