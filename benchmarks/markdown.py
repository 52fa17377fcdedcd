"""Markdown for the manual pages that are generated from result files."""

import re
from collections.abc import Iterable, Mapping, Sequence

Row = Sequence[str]


def format_table(header: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def replace_sections(page: str, sections: Mapping[str, str]) -> str:
    """Replace the text between each pair of markers, `<!-- name -->` and `<!-- /name -->`."""
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- /\1 -->",
        lambda match: f"<!-- {match[1]} -->\n\n{sections[match[1]]}\n\n<!-- /{match[1]} -->",
        page,
        flags=re.DOTALL,
    )
