"""A page of Markdown that can be pasted into a bug report."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from tecore.runtime import outputs

_START = "# tecore report"
PAGE = outputs.Kind(
    "a report of `tecore bench`", outputs.starting_with(f"{_START}\n\n## ".encode())
)


def markdown(sections: Mapping[str, str]) -> str:
    """Each section is shown as it is, but for the user's home folder."""
    parts, home = [_START], os.path.expanduser("~").rstrip("/")
    for title, text in sections.items():
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        shown = re.sub(f"(?<![\\w/]){re.escape(home)}/", "~/", text) if home else text
        parts += [f"## {title}", f"{fence}text\n{shown}\n{fence}"]
    return "\n\n".join(parts) + "\n"
