"""Elimination ordering heuristics. They depend only on factor scopes and variable cardinalities."""
