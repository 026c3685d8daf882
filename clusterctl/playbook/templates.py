"""What a playbook needs of templates before it meets one. Jinja, in `jinja.py`, is slow to import."""

import re
from collections.abc import Mapping
from typing import Any

Namespaces = Mapping[str, Mapping[str, Any]]

_NULL_HINT = (
    "quote the word, or give a template an else, as in {{ rank.gpu or 'none' }}: rank.gpu and rank.numa "
    "are null without `ranks`, without a GPU, or offline without a topology"
)


def as_text(value: Any) -> str:
    """A value as it is written into text. Python's own spelling of null or a list is never what was meant."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | float):
        return str(value)
    if value is None:
        raise ValueError(f"null cannot be written as text; {_NULL_HINT}")
    raise ValueError("a list or mapping cannot be written as text; try `| join(',')`")


def split_hint(text: str) -> tuple[str, str | None]:
    """A ValueError's text is "what is wrong; what to do". A semicolon in quotes is the user's own."""
    for found in re.finditer(r"(?s)(?<!\w)'.*?'(?=[\s;,)]|$)|(; )", text):
        if found[1]:
            return text[: found.start()], text[found.end() :]
    return text, None


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
