"""Numerical integration of a log density over a few real coordinates, independent of any model."""
