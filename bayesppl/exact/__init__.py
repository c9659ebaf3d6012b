"""Exact inference: variable elimination for discrete models, closed forms and quadrature for hybrid ones."""
