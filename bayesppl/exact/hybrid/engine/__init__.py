"""Execution of elimination plans: collapsed densities, their decomposition and their integration."""
