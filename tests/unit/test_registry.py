"""The generic registry, without plugins."""

from functools import partial

import pytest

from xaudit.errors import InputError, format_error
from xaudit.registry import Registry, isolate_registrations


def define_function():
    def get_constant():
        return 1

    return get_constant


def test_registry_iterates_in_registration_order():
    registry = Registry("number")
    registry.register("b", 2)
    registry.register("a", 1)
    assert list(registry.items()) == [("b", 2), ("a", 1)]
    assert len(registry) == 2
    assert "c" not in registry


@pytest.mark.parametrize("name", ["alpah", ["alpha"]])
def test_resolve_suggests_closest_name(name):
    registry = Registry("letter")
    registry.register("alpha", 1)
    with pytest.raises(InputError, match=r"Unknown letter .* Did you mean 'alpha'"):
        registry.resolve(name)


@pytest.mark.parametrize("name", ["", None, define_function])
def test_register_rejects_invalid_name(name):
    with pytest.raises(InputError, match="non-empty string"):
        Registry("number").register(name, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [(define_function, define_function()), (1, 1), (format_error, format_error)],
    ids=["other function", "no definition", "built-in"],
)
def test_register_rejects_duplicate_name(first, second):
    registry = Registry("value")
    registry.register("name", first)
    with pytest.raises(InputError, match="'name' is already registered"):
        registry.register("name", second)
    assert registry["name"] is first


@pytest.mark.parametrize("adapt", [lambda function: function, partial])
def test_redefined_function_replaces_its_registration(adapt):
    registry = Registry("function")
    registry.register("name", adapt(define_function()))
    redefined = registry.register("name", adapt(define_function()))
    assert registry["name"] is redefined


def test_view_filters_values_and_shares_namespace():
    registry = Registry("number")
    even_numbers = registry.create_view(lambda number: number % 2 == 0)
    registry.register("one", 1)
    registry.register("two", 2)
    assert dict(even_numbers) == {"two": 2}
    assert "one" not in even_numbers
    with pytest.raises(InputError, match="already registered"):
        even_numbers.register("one", 4)


def test_isolate_registrations_undoes_additions_and_replacements():
    registry = Registry("function")
    original = registry.register("name", define_function())
    with isolate_registrations():
        registry.register("name", define_function())
        registry.register("added", define_function)
    assert dict(registry) == {"name": original}
