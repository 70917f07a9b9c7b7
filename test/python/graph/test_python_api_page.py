"""The manual page's table lists every function."""

import re
from pathlib import Path

from rabbet import ops

PAGE = Path(__file__).parents[3] / "docs" / "python-api.md"


def test_the_table_has_every_function():
    table = PAGE.read_text().partition("| kind | functions |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(ops.__all__)
