"""Elimination rules. Each module may define EliminationRule subclasses, which `registry` discovers."""
