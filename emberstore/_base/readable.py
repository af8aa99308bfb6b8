"""Figures as people read them."""

import html
from collections.abc import Iterable, Sequence


def format_bytes(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:,.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:,.1f} TiB"


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first cell of each row names it. The notebook gives the style."""

    def line(cells: Sequence[str], headings: int) -> str:
        tags = ("th" if i < headings else "td" for i in range(len(cells)))
        parts = (f"<{t}>{html.escape(cell)}</{t}>" for t, cell in zip(tags, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    head = f"<thead>{line(header, len(header))}</thead>" if header else ""
    body = "".join(line(row, 1) for row in rows)
    return f"<table><caption>{html.escape(caption)}</caption>{head}<tbody>{body}</tbody></table>"
