"""The error that makes a sampler fall back to a more general method."""


class UnsupportedGraphError(Exception):
    """A graph cannot be evaluated, tabulated or traced: an Op is unsupported, or a size limit is exceeded."""
