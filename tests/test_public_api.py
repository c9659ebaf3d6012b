import inspect
import types

import pytest

import bayesppl as bp


def list_public_functions(name):
    member = getattr(bp, name)
    if isinstance(member, types.ModuleType):
        return [member.assert_agrees]
    if not inspect.isclass(member):
        return [member]
    return [value for key, value in vars(member).items() if inspect.isfunction(value) and not key.startswith("_")]


@pytest.mark.parametrize("name", bp.__all__)
def test_public_signatures_are_introspectable(name):
    for function in list_public_functions(name):
        assert inspect.signature(function).parameters
