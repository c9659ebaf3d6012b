"""Parsing and validation of raw spec values (mappings, lists and text) into IR records."""
