"""Intermediate representation: the immutable records that the parser produces and the back ends consume."""
