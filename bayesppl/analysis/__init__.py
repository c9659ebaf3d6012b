"""Analyses built on exact posteriors: derivations and parameter sweeps."""
