"""Translation of a Scenario into a PyMC model."""
