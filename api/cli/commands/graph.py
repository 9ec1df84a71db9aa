"""`refold graph`: a run's steps and calls, with its sub-agents' inside them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import click

from refold.cli.lookup import find_run, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import one_line, print_json
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.projections.graph import ExecutionGraph, StepNode, ToolCallRecord
from refold.projections.loading import RunErased
from refold.projections.log import Log, open_log

Graphs = dict[RunId, ExecutionGraph]

LONGEST_FACT = 120
_BAD, _OPEN = ("red", "#c62828"), ("yellow", "#b26a00")
_COLOURS = {
    **dict.fromkeys(("failed", "refused", "cancelled", "aborted", "cut_off"), _BAD),
    **dict.fromkeys(("unknown", "waiting", "running", "proposed"), _OPEN),
}
# Mermaid reads Markdown, HTML, icons and formulas in a label, and `direction TB` anywhere.
_MERMAID_SYNTAX = re.compile(r"(?<![^\W_])[-_.]|[-_.](?![^\W_])|[^-\w., ]|(?<=direction) ")


class Node(NamedTuple):
    """One line of the tree, or one box of the diagram."""

    facts: list[str]
    status: str = ""
    children: tuple["Node", ...] = ()
    is_run: bool = False
    """A run's children follow one another; those of any other node branch off it."""

    @property
    def lines(self) -> list[str]:
        return [one_line(fact, LONGEST_FACT) for fact in self.facts if fact]


@click.command()
@click.argument("run")
@log_option
@account_option
@json_option
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["tree", "json", "mermaid"], case_sensitive=False),
    help="The same choice, by name.",
)
def command(
    run: str, location: str, account: str | None, as_json: bool, mermaid: bool, form: str | None
) -> None:
    """Draw a run's steps and tool calls.

    Sub-agents are drawn inside the calls that started them. In JSON, each has a line of its own.
    """
    forms = {form, "json" if as_json else None, "mermaid" if mermaid else None} - {None}
    if len(forms) > 1:
        raise InvalidInput("choose one format: tree, json or mermaid")
    with open_log(location, account=account) as log:
        run_id = find_run(log, run)
        graphs = _family(log, run_id)
    if "json" in forms:
        for graph in graphs.values():
            print_json(graph)
    else:
        draw = _flowchart if "mermaid" in forms else _tree
        click.echo("\n".join(draw(_run(run_id, graphs))))


def _family(log: Log, run_id: RunId) -> Graphs:
    graphs = {run_id: log.graph(run_id)}
    for step in graphs[run_id].steps:
        for call in step.tool_calls:
            if call.sub_run is not None:
                with suppress(RunErased):
                    graphs |= _family(log, call.sub_run)
    return graphs


def _duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.1f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:,.1f} s"


def _tokens(prompt: int, completion: int) -> str:
    return f"{prompt:,} tokens in, {completion:,} out" if prompt or completion else ""


def _run(run_id: RunId, graphs: Graphs) -> Node:
    if (graph := graphs.get(run_id)) is None:
        return Node([f"run {short(run_id)}", "erased"])
    placed = [
        *((each.after_step, Node([f"handoff to {each.agent}"])) for each in graph.handoffs),
        *(
            (
                each.after_step,
                Node(
                    [
                        "history compacted" if each.error is None else "compaction failed",
                        _tokens(each.prompt_tokens, each.completion_tokens),
                        each.error or "",
                    ]
                ),
            )
            for each in graph.compactions
        ),
        *((step.iteration - 1, _step(step, graphs)) for step in graph.steps),
    ]
    placed.sort(key=lambda pair: pair[0])
    facts = [graph.agent, f"run {short(run_id)}", f"prompt {graph.prompt_hash[:12]}"]
    end = Node([graph.status, graph.reason], graph.status)
    return Node(facts, children=(*(node for _, node in placed), end), is_run=True)


def _step(step: StepNode, graphs: Graphs) -> Node:
    last = step.attempts[-1]
    facts = [
        f"step {step.iteration - 1}",
        last.model,
        "running" if last.status == "running" else _duration(step.duration_ms),
        _tokens(step.prompt_tokens, step.completion_tokens),
        step.finish_reason or "",
    ]
    children = [
        Node(
            [f"attempt {number}", attempt.model, attempt.status.replace("_", " "), attempt.error],
            attempt.status,
        )
        for number, attempt in enumerate(step.attempts, 1)
        if attempt.status in ("failed", "cut_off")
    ]
    if step.output_problem is not None:
        children.append(Node(["answer discarded", step.output_problem], "refused"))
    children += [_call(call, graphs) for call in step.tool_calls]
    return Node(facts, last.status, tuple(children))


def _call(call: ToolCallRecord, graphs: Graphs) -> Node:
    facts = [
        call.tool_name,
        "outcome unknown" if call.status == "unknown" else call.status,
        _duration(call.duration_ms),
        f"{call.attempts} attempts" if call.attempts > 1 else "",
        *(f"{choice} by {by}" for choice, by in call.decisions),
        call.reason,
    ]
    return Node(facts, call.status, () if call.sub_run is None else (_run(call.sub_run, graphs),))


def _tree(node: Node, lead: str = "", indent: str = "") -> Iterator[str]:
    text = "  ".join(node.lines)
    yield lead + (click.style(text, _COLOURS[node.status][0]) if node.status in _COLOURS else text)
    for number, child in enumerate(node.children, 1):
        branch, below = ("└─ ", "   ") if number == len(node.children) else ("├─ ", "│  ")
        yield from _tree(child, indent + branch, indent + below)


def _flowchart(root: Node) -> list[str]:
    lines, numbers = ["flowchart TD"], count()

    def draw(node: Node, before: str | None, arrow: str) -> str:
        name = f"n{next(numbers)}"
        label = "<br/>".join(
            _MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", line) for line in node.lines
        )
        box = f'{name}(["{label}"])' if node.is_run else f'{name}["{label}"]'
        lines.append(f"  {box}" if before is None else f"  {before} {arrow} {box}")
        if node.status in _COLOURS:
            lines.append(f"  style {name} stroke:{_COLOURS[node.status][1]},stroke-width:2px")
        previous = name
        for child in node.children:
            previous = draw(child, previous, "-->") if node.is_run else draw(child, name, "-.->")
        return name

    draw(root, None, "")
    return lines
