"""Sum-product contraction of discrete factors: planning, and NumPy and Numba back ends."""
