"""Exact inference for scenarios with numeric variables, plates or uncertain tables."""
