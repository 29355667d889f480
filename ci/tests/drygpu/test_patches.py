from types import SimpleNamespace

from drygpu import patches


def test_an_attribute_is_as_it_was_afterwards_even_if_that_was_none():
    owner = SimpleNamespace(own=None)
    with patches.attribute(owner, "own", 1), patches.attribute(owner, "new", 2):
        assert vars(owner) == {"own": 1, "new": 2}
    assert vars(owner) == {"own": None}
