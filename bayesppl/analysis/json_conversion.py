"""Converts result records to the dicts, lists and finite numbers of JSON."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from bayesppl.analysis.probability_value import ProbabilityValue

MAX_DENOMINATOR = 10**100


def convert_to_json(value: object) -> Any:
    """Convert `value` recursively. NaN and infinities become None."""
    if isinstance(value, float | Fraction):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, ProbabilityValue):
        has_short_fraction = value.exact is not None and value.exact.denominator < MAX_DENOMINATOR
        exact = {"exact": str(value.exact)} if has_short_fraction else {}
        return {"value": convert_to_json(float(value)), "log": convert_to_json(value.log), **exact}
    if is_dataclass(value):
        return {field.name: convert_to_json(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "_asdict"):
        return convert_to_json(value._asdict())
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return convert_to_json(value.tolist())
    if isinstance(value, tuple | list):
        return [convert_to_json(item) for item in value]
    return value
