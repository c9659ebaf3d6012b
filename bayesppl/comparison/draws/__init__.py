"""Parsing and validation of draws from any sampler into the common `Draws` representation."""
