"""What the log holds, as conversations in chat format."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from refold.cli.lookup import all_runs, own_state
from refold.projections.log import Log, reader_of
from refold.projections.state import RunSummary
from refold.providers.chat_format import Json
from refold.providers.recorded import declared_tools
from refold.providers.transcripts import chats_of


class Conversation(Struct, frozen=True):
    id: str
    messages: list[Json]
    tools: list[Json]


def thread_runs(log: Log, account: str | None, thread: str) -> list[RunSummary]:
    """The runs of one account's thread: other accounts may have a thread of the same name."""
    scoped = log if account is None else log.for_account(account)
    return [run for run in all_runs(scoped, thread=thread) if run.account == account]


def conversation_of(log: Log, name: str, runs: Iterable[RunSummary]) -> Conversation:
    """The runs' transcripts in the order of their turns. Each new prompt is a system message."""
    messages: list[Json] = []
    tools: list[Json] = []
    prompt = ""
    states = (own_state(log, run.run_id) for run in runs)
    for state in sorted(states, key=lambda state: state.start.ticket or 0):
        definition = state.origin.definition
        text, said = definition.prompt.text, state.messages
        if state.start.fork is not None:  # it opens its thread with all that it inherited
            fork = reader_of(log).state(state.id)
            said = [*fork.history.head, *fork.history.tail]
            if fork.variant is not None and fork.variant.prompt is not None:
                text = fork.variant.prompt
        if text not in ("", prompt) and not (definition.imported and messages):
            prompt = text
            messages.append({"role": "system", "content": prompt})
        messages += chats_of(said)
        for agent in (state.origin, state.agent):
            tools = _merged(tools, declared_tools(agent.definition))
    return Conversation(name, messages, tools)


def _merged(earlier: list[Json], later: list[Json]) -> list[Json]:
    if not earlier or earlier == later:
        return later
    return list({_name_of(tool): tool for tool in (*earlier, *later)}.values())


def _name_of(tool: Json) -> Any:
    function = tool.get("function")
    return repr(function.get("name") if isinstance(function, dict) else tool)


def conversations(log: Log, thread: str | None = None) -> Iterator[Conversation]:
    """Each thread, and each run that has none, oldest first. Sub-agents' runs are left out."""
    seen: set[tuple[str | None, str]] = set()
    for run in all_runs(log, thread=thread):
        if run.parent is not None:
            continue
        if run.thread is None:
            yield conversation_of(log, str(run.run_id), [run])
        elif (run.account, run.thread) not in seen:
            seen.add((run.account, run.thread))
            yield conversation_of(log, run.thread, thread_runs(log, run.account, run.thread))
