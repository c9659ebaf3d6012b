"""The log density of a PyMC model and its gradient, with finite discrete variables marginalized out."""
