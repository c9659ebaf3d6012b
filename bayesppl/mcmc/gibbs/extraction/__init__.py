"""Extraction of a factor graph from a PyMC model's log-probability, by NumPy evaluation without compilation."""
