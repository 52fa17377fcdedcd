"""Tables as Markdown and LaTeX, with all user text escaped."""

import re
from collections.abc import Iterable, Sequence

from t2da.study.tables import Table

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "−": "$-$",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def format_markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = [f"# {_escape_markdown(title)}"]
    for table in tables:
        blocks.append(f"## {_escape_markdown(table.title)}")
        blocks += [format_markdown_table(table)] if table.rows else []
        blocks += [_escape_paragraph(table.note)] if table.note else []
    blocks.append("\n".join(f"- {_escape_paragraph(note)}" for note in notes))
    return "\n\n".join(blocks) + "\n"


def format_markdown_table(table: Table) -> str:
    header, *rows = (_format_markdown_row(map(_escape_markdown, row)) for row in (table.header, *table.rows))
    rule = _format_markdown_row("---:" if numeric else "---" for numeric in table.is_numeric)
    return "\n".join([header, rule, *rows])


def format_latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    lines = [
        "% Needs \\usepackage{booktabs, graphicx}.",
        *(f"% {_collapse_whitespace(note)}" for note in notes),
    ]
    for table in tables:
        if table.rows:
            header, *rows = (
                " & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.rows)
            )
            caption = " ".join(_add_period(text) for text in (title, table.title, table.note) if text)
            lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{_escape_latex(caption)}}}"]
            lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
            lines += [
                rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in table.is_numeric)}}}"
            ]
            lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
            lines += [r"\end{tabular}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _add_period(text: str) -> str:
    return text if text.endswith(".") else f"{text}."


def _collapse_whitespace(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _collapse_whitespace(text))


def _escape_paragraph(text: str) -> str:
    """Also escapes a leading list or rule marker."""
    return re.sub(r"^(\d+(?=[.)])|(?=[-+]))", r"\1\\", _escape_markdown(text))


def _format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_latex(text: str) -> str:
    signed = re.sub(r"(?<![\w-])-(?=\d)", "−", _collapse_whitespace(text))
    return re.sub("-(?=-)", "-{}", signed.translate(str.maketrans(LATEX_ESCAPES)))
