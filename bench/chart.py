"""How many times better than the best peer, as an SVG.

An image cannot know the colour of its page, so every colour here reads on white and on black.
"""

import math
from collections.abc import Sequence
from html import escape

from bench.figures import Figure, number

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 290, 690, 62, 40
INK, AHEAD, BEHIND = "#737d89", "#1f8f86", "#cf6a32"
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def advantage(figure: Figure) -> float:
    return 1 / figure.ratio if figure.target.lower_is_better else figure.ratio


def chart(figures: Sequence[Figure], caption: str) -> str:
    rows = [figure for figure in figures if figure.charted and figure.baseline]
    gains = [advantage(figure) for figure in rows]
    low, high = min([1, *gains]) / 1.1, max([2, *gains])
    bottom = TOP + ROW * len(rows)

    def x(gain: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * math.log(gain / low) / math.log(high / low))

    parts = [_text(0, 18, "refold against the best peer", 16, weight=600)]
    parts.append(_text(0, 37, "Times faster, or times smaller, on a logarithmic scale", 12))
    for tick in (tick for tick in TICKS if low <= tick <= high):
        stroke = f'stroke="{INK}" stroke-opacity="{1 if tick == 1 else 0.22}"'
        parts.append(f'<path d="M{x(tick)}.5 {TOP - 6}V{bottom}" {stroke}/>')
        label = "peer" if tick == 1 else f"{tick:g}&#215;"
        parts.append(_text(x(tick), bottom + 16, label, 11, anchor="middle"))
    for place, (figure, gain) in enumerate(zip(rows, gains, strict=True)):
        y, colour = TOP + ROW * place, AHEAD if gain >= 1 else BEHIND
        start, end = sorted((x(1), x(gain)))
        peer = f"{figure.baseline.name} {number(figure.baseline.value)}"
        parts += [
            _text(0, y + 13, escape(figure.name), 13, weight=600),
            _text(0, y + 28, escape(f"{number(figure.value)} {figure.unit}; {peer}"), 11),
            f'<rect x="{start}" y="{y + 6}" width="{end - start + 1}" height="20" rx="3"'
            f' fill="{colour}"/>',
            _text(end + 8, y + 21, f"{gain:.1f}&#215;", 14, weight=700, fill=colour),
        ]
    parts.append(_text(0, bottom + 40, escape(caption), 11))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 48}"'
        f' width="{WIDTH}" role="img" font-family="system-ui, sans-serif">\n'
        "<title>refold against the best peer</title>\n" + "\n".join(parts) + "\n</svg>\n"
    )


def _text(
    x: int,
    y: int,
    markup: str,
    size: int,
    weight: int = 400,
    anchor: str = "start",
    fill: str = INK,
) -> str:
    style = f'font-size="{size}" font-weight="{weight}" text-anchor="{anchor}" fill="{fill}"'
    return f'<text x="{x}" y="{y}" {style}>{markup}</text>'
