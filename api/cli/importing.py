"""Importing conversations. The file is read twice: to check all of it, and then to run it.

A conversation is compared with its thread, and only what the thread lacks is run. A run's id
follows from its thread and its place there, so an import that was cut off joins its own runs.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import file_digest, sha256
from itertools import chain
from typing import IO, Any

import msgspec
from msgspec import Struct

from refold.actors.inputs import check_name
from refold.actors.runtime import Runtime
from refold.actors.step import MAX_CALLS
from refold.agents.agent import Agent
from refold.cli.conversations import Conversation, conversation_of, thread_runs
from refold.cli.json_file import read_values
from refold.cli.lookup import all_runs
from refold.events.codec import storable
from refold.events.errors import InvalidInput, NotFound, RefoldError
from refold.events.ids import RunId, derive
from refold.events.run import ModelReplied, Reason, RunStarted, ToolFinished
from refold.events.values import plain
from refold.projections.loading import RunErased
from refold.projections.log import Log
from refold.providers.recorded import RECORDING_ENDS, Recording, recorded_agent
from refold.providers.transcripts import Turn, prompt_of, turns_of

BATCH, BATCH_BYTES = 256, 16 * 2**20
"""So many conversations run at once, in a runtime that lasts no longer: that bounds memory."""


class Plan(Struct, frozen=True):
    """What a thread lacks of a conversation."""

    conversation: Conversation
    turns: dict[RunId, Turn]
    resumed_as: str | None = None
    """The name of the agent, if an import was cut off in the first of these turns."""
    erased: bool = False


class Report(Struct):
    conversations: int = 0
    unchanged: int = 0
    """Of those, how many the log held already."""
    erased: int = 0
    """And how many it has erased. They are not brought back."""
    runs: int = 0


class Import:
    def __init__(self, file: IO[bytes], account: str | None) -> None:
        self.report = Report()
        self._file, self._account = file, account
        # A runtime resumes every run of its agents' names, so each file has a name of its own.
        contents = file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        self._name = f"imported:{derive('import', account, contents).hex[:12]}"
        self._wanted: set[int] = set()
        """The conversations that have something to add, by their place in the file."""
        self._resumed: list[Plan] = []

    def check(self, log: Log | None, progress: Callable[[], None]) -> None:
        """Find what there is to do, or raise `InvalidInput` naming the first bad line."""
        seen: dict[str, tuple[int, bytes]] = {}
        for place, (line, value) in enumerate(read_values(self._file)):
            with _on_line(line):
                conversation = _conversation(value)
                digest = sha256(msgspec.json.encode(conversation, order="sorted")).digest()
                if earlier := seen.get(conversation.id):
                    if earlier[1] != digest:
                        raise InvalidInput(f"line {earlier[0]} has the id {conversation.id!r} too")
                    continue
                seen[conversation.id] = line, digest
                plan = self._plan(log, conversation)
                if plan.turns:
                    self._agent(plan, Recording())
                    _check_storable(plan.turns.values())
            self.report.conversations += 1
            self.report.unchanged += not (plan.turns or plan.erased)
            self.report.erased += plan.erased
            if plan.resumed_as:
                self._resumed.append(plan)
            elif plan.turns:
                self._wanted.add(place)
            progress()
        if not seen:
            raise InvalidInput("the file holds no conversations")
        if log is not None:
            self._check_resumed(log)

    def _check_resumed(self, log: Log) -> None:
        threads = {plan.conversation.id for plan in self._resumed}
        for name in {plan.resumed_as for plan in self._resumed} - {self._name}:
            for run in all_runs(log, agent=name, status="running"):
                if run.thread not in threads:
                    raise InvalidInput(
                        f"an import was cut off in {run.thread!r}, which this file lacks:"
                        " finish that import first"
                    )

    def _plan(self, log: Log | None, conversation: Conversation) -> Plan:
        thread, chats = conversation.id, conversation.messages
        start = 1 if prompt_of(chats) else 0
        if start == len(chats):
            raise InvalidInput("it has only a system message")
        runs = thread_runs(log, self._account, thread) if log else []
        done = [run for run in runs if run.status not in ("running", "waiting")]
        going = next((run for run in runs if run.status in ("running", "waiting")), None)
        if log and runs:
            logged = conversation_of(log, thread, runs)
            _check_agreement(conversation, logged)
            if going and going.imported:
                logged = conversation_of(log, thread, done)
            elif len(logged.messages) >= len(chats):
                return Plan(conversation, {})
            elif going:
                raise InvalidInput(f"the thread {thread!r} has a run that has not finished")
            start = max(start, len(logged.messages))
        turns = {
            RunId.of(derive("imported run", self._account, thread, number)): turn
            for number, turn in enumerate(turns_of(chats, start), len(done))
        }
        if log and turns and _was_erased(log, next(iter(turns))):
            return Plan(conversation, {}, erased=True)
        return Plan(conversation, turns, going.agent if going and turns else None)

    def _agent(self, plan: Plan, recording: Recording) -> Agent:
        chats, tools = plan.conversation.messages, plan.conversation.tools
        name, turns = plan.resumed_as or self._name, list(plan.turns.values())
        return recorded_agent(name, recording, prompt_of(chats), tools, turns)

    async def run(self, location: str, log: Log, progress: Callable[[], None]) -> None:
        fresh = (
            self._plan(log, _conversation(value))
            for place, (_, value) in enumerate(read_values(self._file))
            if place in self._wanted
        )
        for batch in chain([self._resumed] if self._resumed else [], _batches(fresh)):
            recording = Recording()
            for plan in batch:
                for run_id, turn in plan.turns.items():
                    recording.add(run_id, turn)
            async with Runtime(location, close_timeout=0) as runtime:
                work = [self._enact(runtime, plan, recording, progress) for plan in batch]
                await asyncio.gather(*work)

    async def _enact(
        self, runtime: Runtime, plan: Plan, recording: Recording, progress: Callable[[], None]
    ) -> None:
        agent, thread = self._agent(plan, recording), plan.conversation.id
        for run_id, turn in plan.turns.items():
            result = await runtime.arun(
                agent, turn.input, run_id=run_id, thread=thread, account=self._account
            )
            if result.status != "completed" and result.reason != _RAN_OUT:
                why = result.reason or "see `refold pending`"
                raise RefoldError(f"the run {run_id} of {thread!r} is {result.status}: {why}")
            self.report.runs += 1
        progress()


_RAN_OUT = Reason("terminated", RECORDING_ENDS)


@contextmanager
def _on_line(line: int) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"line {line}: {error}") from None


def _conversation(value: Any) -> Conversation:
    if not isinstance(value, dict):
        raise InvalidInput("a conversation is an object with an 'id' and 'messages'")
    name = str(value["id"]) if type(value.get("id")) is int else value.get("id")
    check_name("its 'id'", name)
    messages, tools = plain([value.get("messages"), value.get("tools") or []])
    if not isinstance(messages, list) or not messages:
        raise InvalidInput("its 'messages' must be a list that is not empty")
    for place, message in enumerate(messages, 1):
        if not isinstance(message, dict):
            raise InvalidInput(f"message {place}: a message must be an object")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InvalidInput("its 'tools' must be a list of objects")
    return Conversation(str(name), messages, tools)


def _check_agreement(given: Conversation, logged: Conversation) -> None:
    """One may go on beyond the other, but the log's past cannot change."""
    pairs = enumerate(zip(given.messages, logged.messages, strict=False), 1)
    what = next((f"message {n}" for n, (new, old) in pairs if new != old), None)
    grown = len(given.messages) > len(logged.messages)
    if not (what or grown) and any(tool not in logged.tools for tool in given.tools):
        what = "its tools"
    if what:
        raise InvalidInput(
            f"the log has a thread {given.id!r} that differs in {what}: give this one another id"
        )


def _was_erased(log: Log, run_id: RunId) -> bool:
    try:
        log.events(run_id)
    except NotFound as missing:
        return isinstance(missing, RunErased)
    return False


def _check_storable(turns: Iterable[Turn]) -> None:
    for turn in turns:
        storable(RunStarted("", "", tuple(turn.input)))
        for exchange in turn.exchanges:
            if len(exchange.results) > MAX_CALLS:
                raise InvalidInput(f"a reply has more than {MAX_CALLS:,} calls")
            storable(ModelReplied(0, exchange.reply.parts, "end_turn"))
            for result in exchange.results.values():
                storable(ToolFinished(0, 0, result.content, 0))


def _batches(plans: Iterable[Plan]) -> Iterator[list[Plan]]:
    batch: list[Plan] = []
    size = 0
    for plan in plans:
        batch.append(plan)
        size += len(msgspec.json.encode(plan.conversation))
        if len(batch) == BATCH or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
