"""Batched univariate distributions: parametric families, truncation and finite mixtures."""
