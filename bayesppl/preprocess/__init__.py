"""Scenario transformations that require inference: parameter learning by EM, and Jeffrey's rule."""
