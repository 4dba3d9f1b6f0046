"""Parsing of the memory budget."""

import pytest

from lowlight.core.validation import parse_memory_budget


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2GB", 2 * 10**9), ("1.5 mib", 3 * 2**19), (".5k", 500), ("1e6", 10**6), ("7 B", 7)],
)
def test_memory_budget_has_decimal_and_binary_prefixes(text, expected):
    assert parse_memory_budget(text) == expected


@pytest.mark.parametrize("text", ["", "GB", "1.2.3MB", "2 GB free", "1e999", "0"])
def test_invalid_memory_budget_is_named(text):
    with pytest.raises(ValueError, match="memory"):
        parse_memory_budget(text)
