"""Simulation-based calibration: a test of a sampler that needs no reference posterior."""
