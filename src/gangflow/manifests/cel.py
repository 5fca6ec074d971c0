"""Builds the rules in CEL by which the API server admits an object, with no webhook and no certificates.

The rules only bring a refusal forward: `Kind.faults` decides what runs. The exception is what may not change, which
only the API server can see. The estimated cost of a rule is limited, and grows with the `maxItems` of its lists.

The API server stores an empty text or list as it was sent, and a Go client adds or drops those when it writes a job
back. So a rule reads an optional one through `optional_text` or `optional_list`, which give the same for either.
"""

from typing import NamedTuple

NAME_LENGTH = "size(self.metadata.name)"


class Rule(NamedTuple):
    """A condition in CEL, and the message for a job that breaks it."""

    at: str  # the path of `self`, with `*` for each item; a rule that reads the job's name sits at the root
    holds: str
    message: str


def fixed(at: str, field: str, *values: str) -> Rule:
    """Return the rule that a field cannot change, given expressions in `self` for all that it says."""
    holds = " && ".join(f"({value}) == ({value.replace('self', 'oldSelf')})" for value in values)
    return Rule(at, holds, f"{field} cannot change. Delete the job and apply it again.")


def optional_text(path: str, default: str = "''") -> str:
    """Return an expression for an optional text. Any field on its path may be absent."""
    is_set = f"{path.replace('.', '.?')}.orValue('') != ''"
    return f"({is_set} ? {path} : {default})"


def optional_list(path: str, each: str = "") -> str:
    """Return an expression for an optional list, or for the list of `each`, an expression in `it`, over its items."""
    mapped = f"{path}.map(it, {each})" if each else path
    return f"(has({path}) ? {mapped} : [])"


def holds_for_each(items: str, item: str, holds: str) -> str:
    return f"(!has({items}) || {items}.all({item}, {holds}))"


def last_index_digits(count: str) -> str:
    """Return an expression for the number of digits of the last index."""
    return f"size(string({count} > 0 ? {count} - 1 : 0))"


def name_too_long(what: str, fix: str) -> str:
    return f"{what} would pass the limit of 63 characters. Shorten {fix}."
