"""Fills in a page's template. Whatever is put into it stays text."""

from typing import Any

import jinja2

from trustclip.errors import printable
from trustclip.formatting import format_number


def fill(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trustclip.report", "."),
        autoescape=True,
        finalize=printable,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["number"] = format_number
    templates.filters["sentence"] = _as_sentence
    return templates.get_template(template).render(**values)


def _as_sentence(line: str) -> str:
    """A line for the terminal, with a capital and a full stop."""
    return f"{line[0].upper()}{line[1:].removesuffix('.')}."
