"""Patches are undone exactly, and never take another library's wrapper with them."""

import types

import pytest

from oomwise._base.patching import Patches, patched


class Base:
    def greet(self):
        return "hello"


class Frozen(Base):
    def __setattr__(self, name, value):
        raise AttributeError(name)


@pytest.mark.parametrize("owner", [Base, Frozen, Frozen(), types.ModuleType("empty")])
def test_an_attribute_is_restored_even_after_an_error(owner):
    before = dict(vars(owner))

    with pytest.raises(KeyError), patched(owner, "greet", 1), patched(owner, "greet", 2):
        assert owner.greet == 2
        raise KeyError

    assert vars(owner) == before


def test_a_wrapper_reaches_every_alias_and_is_undone():
    home, alias = types.SimpleNamespace(size=len), types.SimpleNamespace(size=len)

    with Patches() as patches:
        patches.wrap(home, "size", lambda original, value: -original(value), alias)
        assert home.size is alias.size and (alias.size("ab"), alias.size.__name__) == (-2, "len")

    assert home.size is alias.size is len


def test_a_wrapper_that_was_wrapped_in_turn_stays_and_only_passes_calls_on():
    home = types.SimpleNamespace(size=len)

    with Patches() as patches:
        ours = patches.wrap(home, "size", lambda original, value: -original(value))
        home.size = lambda value: 10 * ours(value)

    assert home.size("ab") == 20
