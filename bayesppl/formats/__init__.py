"""Conversion between a Scenario and spec files, network files, and pgmpy and pyAgrum objects."""
