"""`help()` describes every public name, parameter and field."""

import dataclasses
import inspect
import re

import pytest

import torch2engine as t2e


def words(thing):
    return set(re.findall(r"\w+", inspect.getdoc(thing) or ""))


@pytest.mark.parametrize("name", [name for name in t2e.__all__ if name.islower()])
def test_a_function_describes_each_parameter(name):
    function = getattr(t2e, name)
    parameters = set(inspect.signature(function).parameters)
    if "means what it" in function.__doc__:
        parameters -= set(inspect.signature(t2e.convert).parameters)
    assert parameters <= words(function)
    assert name in words(t2e)


def test_convert_lists_its_options_in_the_order_of_its_signature():
    listed = re.findall(r"^    ([a-z_]+): ", inspect.getdoc(t2e.convert), re.MULTILINE)
    assert listed == list(inspect.signature(t2e.convert).parameters)


@pytest.mark.parametrize("name", ["Blocker", "BuilderConfig", "Report"])
def test_a_record_describes_each_field(name):
    record = getattr(t2e, name)
    assert {field.name for field in dataclasses.fields(record) if field.name[0] != "_"} <= words(record)


@pytest.mark.parametrize("name", ["Engine", "EngineModule", "Engines", "Error", "NumpyModule"])
def test_a_class_describes_each_method(name):
    members = {key: value for key, value in vars(getattr(t2e, name)).items() if key[0] != "_"}
    described = {key: words(value) for key, value in members.items() if isinstance(value, property) or callable(value)}
    assert [key for key, text in described.items() if not text] == []
