"""Quiet access to PyMC, PyTensor and ArviZ: lazy imports, and suppression of their warnings and log records.

Other modules import submodules of PyMC and PyTensor directly. Import-time messages are suppressed only if the
first import goes through `pm`, `pt` or `pytensor` here, as it does in `chains`, `model` and `gibbs.step`.
"""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

LAZY_MODULES = {"pm": "pymc", "pt": "pytensor.tensor", "pytensor": "pytensor"}
LIBRARY_LOGGERS = ("arviz", "arviz_base", "arviz_stats", "matplotlib", "pymc", "pytensor")


def _reject_record(record: logging.LogRecord) -> bool:
    return False


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Suppress Python warnings, NumPy floating-point errors and LIBRARY_LOGGERS, and restore the settings on exit."""
    loggers = [logging.getLogger(name) for name in LIBRARY_LOGGERS]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            if logger.level == logging.CRITICAL:  # Otherwise the library set its own level during import.
                logger.setLevel(level)


@contextmanager
def _suppress_import_warnings() -> Iterator[None]:
    # PyTensor resets its log level during import, so its messages about a missing compiler or BLAS need a filter.
    loggers = [logging.getLogger(f"pytensor.{name}") for name in ("configdefaults", "tensor.blas")]
    for logger in loggers:
        logger.addFilter(_reject_record)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(_reject_record)


def import_arviz() -> ModuleType:
    """Import and return ArviZ, with its import-time warnings suppressed."""
    with _suppress_import_warnings():
        return importlib.import_module("arviz")


def __getattr__(name: str) -> Any:
    """Import PyMC and PyTensor on first access. Reading saved draws requires neither."""
    if name not in LAZY_MODULES:
        raise AttributeError(name)
    with _suppress_import_warnings():
        return importlib.import_module(LAZY_MODULES[name])
