"""Markers for tests that need a dependency with no build for Python 3.15."""

from importlib.util import find_spec

import pytest

HAS_H5PY = find_spec("h5py") is not None
requires_h5py = pytest.mark.skipif(not HAS_H5PY, reason="h5py is not installed")
