"""Matplotlib figures: one module for each plot kind, selected by `dispatch`."""
