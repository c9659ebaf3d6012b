"""Access from a result record to functions of a higher layer, whose modules the package registers by role."""

from importlib import import_module
from types import ModuleType

_module_names: dict[str, str] = {}


def register_module(role: str, module_name: str) -> None:
    """Register the module that `load_module(role)` imports."""
    _module_names[role] = module_name


def load_module(role: str) -> ModuleType:
    """Import and return the module that is registered for `role`."""
    return import_module(_module_names[role])
