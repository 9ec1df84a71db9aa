"""Where the boxes and lines of the execution graph go.

Steps run down a spine, and their calls branch off to the right. A sub-agent is the same drawing
again, in a frame below the call that started it.
"""

from collections.abc import Sequence
from unicodedata import east_asian_width

from msgspec import Struct, field

from refold.events.display import safe
from refold.viewer.outline import Node, tooltip
from refold.viewer.rendering import duration

WIDTH, BRANCH, GAP, INDENT, PADDING, SPINE = 216, 36, 18, 40, 14, 20
LINE, TITLE_COLUMNS, FACT_COLUMNS = 16, 26, 32


class Box(Struct, frozen=True):
    node: Node
    x: int
    y: int
    height: int
    title: str
    aside: str
    lines: list[str]
    tooltip: str
    width: int = WIDTH


class Drawing(Struct):
    boxes: list[Box] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    frames: list[tuple[int, int, int, int]] = field(default_factory=list)
    width: int = 0
    height: int = 0


def draw(nodes: Sequence[Node]) -> Drawing:
    drawing = Drawing()
    drawing.width, drawing.height = (edge + 2 for edge in _column(drawing, nodes, 2, 2))
    drawing.frames.reverse()  # an outer frame is finished last, and must be painted first
    return drawing


def _column(drawing: Drawing, nodes: Sequence[Node], x: int, y: int) -> tuple[int, int]:
    """Draw one run, and return its right and bottom edges."""
    right, above = x + WIDTH, None
    for node in nodes:
        box = _place(drawing, node, x, y)
        if above is not None:
            drawing.edges.append(f"M{x + SPINE} {above}V{y}")
        above = y + box.height
        reach, bottom = _branches(drawing, box)
        right, y = max(right, reach), bottom + GAP
    return right, y - GAP


def _branches(drawing: Drawing, step: Box) -> tuple[int, int]:
    right, bottom = step.x + WIDTH, step.y + step.height
    x, y, calls = right + BRANCH, step.y, []
    for node in step.node.branches:
        calls.append(box := _place(drawing, node, x, y))
        turn = f"H{x - BRANCH // 2}V{y + 10}q0 8 8 8" if y > step.y else ""
        drawing.edges.append(f"M{step.x + WIDTH} {step.y + 18}{turn}H{x}")
        right, bottom, y = x + WIDTH, max(bottom, y + box.height), y + box.height + 8
    for call in calls:
        if call.node.sub_run:
            left, top = step.x + INDENT, bottom + GAP
            edges = _column(drawing, call.node.sub_run, left + PADDING, top + PADDING)
            reach, bottom = max(edges[0], x + WIDTH + INDENT) + PADDING, edges[1] + PADDING
            drawing.frames.append((left, top, reach - left, bottom - top))
            drawing.edges.append(f"M{x + WIDTH} {call.y + 18}h12q8 0 8 8V{top}")
            right = max(right, reach)
    return right, bottom


def _place(drawing: Drawing, node: Node, x: int, y: int) -> Box:
    aside = duration(node.milliseconds)
    lines = [_fit(fact, FACT_COLUMNS) for fact in node.facts if fact]
    title = _fit(node.title, TITLE_COLUMNS - len(aside))
    box = Box(node, x, y, 34 + LINE * len(lines), title, aside, lines, tooltip(node))
    drawing.boxes.append(box)
    return box


def _fit(text: str, columns: int) -> str:
    """SVG does not cut text that is too long for its box."""
    text, used = safe(text[: columns + 1]), 0
    for index, character in enumerate(text):
        used += 2 if east_asian_width(character) in "WF" else 1
        if used > columns:
            return text[: index - 1] + "…"
    return text
