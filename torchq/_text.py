"""Text for people to read: sizes, tables, and names that can't steer a terminal."""

from collections.abc import Sequence
from html import escape

Cells = Sequence[Sequence[str]]


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"


def printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def as_text(cells: Cells, text_columns: int) -> str:
    """The first row is the heading. Columns after the text are numbers, and align right."""
    cells = [[printable(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def as_html(cells: Cells, text_columns: int) -> str:
    def row_html(row: Sequence[str], tag: str) -> str:
        sides = ["left"] * text_columns + ["right"] * (len(row) - text_columns)
        pairs = zip(row, sides, strict=True)
        inner = (f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for cell, side in pairs)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row_html(row, "td") for row in cells[1:])
    return f"<table><thead>{row_html(cells[0], 'th')}</thead><tbody>{body}</tbody></table>"
