"""Discovery of the elimination rules, so that a new rule needs only its own module in this package."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module

from bayesppl.exact.hybrid import rules
from bayesppl.exact.hybrid.rules.base import EliminationRule


@cache
def discover_rules() -> tuple[type[EliminationRule], ...]:
    """Return the concrete EliminationRule subclasses of the package's modules, by decreasing priority."""
    modules = [import_module(f"{rules.__name__}.{info.name}") for info in pkgutil.iter_modules(rules.__path__)]
    rule_classes = [
        member
        for module in modules
        for _, member in inspect.getmembers(module, inspect.isclass)
        if member.__module__ == module.__name__ and issubclass(member, EliminationRule)
        if not inspect.isabstract(member)
    ]
    return tuple(sorted(rule_classes, key=lambda rule: -rule.priority))
