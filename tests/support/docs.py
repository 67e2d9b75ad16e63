"""The examples in the manual, so that tests run what the pages show."""

import re

from tests.support.lab import ROOT


def example(page, name):
    """The fenced block that follows `<!-- example: name -->` in docs/`page`."""
    text = (ROOT / "docs" / page).read_text()
    found = re.search(rf"<!-- example: {re.escape(name)} -->\s*```\w*\n(.*?)^```", text, re.S | re.M)
    assert found, f"{page} has no example {name}"
    return found[1]
