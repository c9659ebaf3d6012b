"""Public entry points that combine preprocessing with the exact solver, the sampler and the file formats."""
