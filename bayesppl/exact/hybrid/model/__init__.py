"""The lowered model: nodes and factors, their evaluation, and the static analysis of their expressions."""
