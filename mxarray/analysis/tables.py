"""Tables as text and as HTML. The HTML sets no colours, so it follows the page's theme."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]
"""The header, then the body."""

_CELL = "padding:2px 10px;white-space:nowrap;font-variant-numeric:tabular-nums"
_RULE = "border-bottom:1px solid rgba(128,128,128,0.5)"


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def as_html(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str, style: str) -> str:
        cells = (
            f'<{tag} style="{style};text-align:{"right" if column else "left"}">{escape(cell)}</{tag}>'
            for column, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td", _CELL) for row in rows[1:])
    return (
        '<table style="border-collapse:collapse;margin:4px 0 8px">'
        f"<thead>{line(rows[0], 'th', f'{_CELL};{_RULE}')}</thead><tbody>{body}</tbody></table>"
    )


def card(title: str, details: str, *tables: Rows) -> str:
    heading = f'<b>{escape(title)}</b> <span style="opacity:0.75">{escape(details)}</span>'
    return f'<div style="overflow-x:auto"><div>{heading}</div>{"".join(map(as_html, tables))}</div>'
