"""Any mix of runs, overlapping tools, updates, decisions, cancels and restarts keeps P4 and P7."""

import asyncio
import json
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from refold import Agent, AlreadyDecided, Compaction, RunId, Runtime, ToolContext, tool
from refold.projections.builtin import BUILTIN_KEYS, read_key
from refold.projections.index import run_rows
from refold.projections.loading import Loader, fold_run, timeline_of
from refold.store.opening import open_store
from refold.testing import Call, FunctionModel, Reply
from tests.actors.test_keys import KEYS, Cart, Total
from tests.support import assert_sendable


async def count(ctx: ToolContext):
    await asyncio.sleep(0)
    ctx.update(Total, 1)
    ctx.update(Cart, "tea")
    return "counted"


async def hang():
    await asyncio.Event().wait()


TOOLS = [
    tool(count, name="read", effect="read"),
    tool(count, name="write", effect="idempotent"),
    tool(count, name="gated", effect="idempotent", approval=True),
    tool(hang, name="slow", effect="read", timeout=0.01),
    tool(hang, name="doubtful", timeout=0.01),
]
scripts = st.lists(
    st.lists(
        st.sampled_from([*(each.name for each in TOOLS), "read", "unknown"]), min_size=1, max_size=4
    ),
    max_size=3,
)


def values(state):
    keys = {**BUILTIN_KEYS, **KEYS}
    return {name: read_key(state, key) for name, key in keys.items()}, list(state.messages)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "log"
        self.scripts, self.requests, self.live = {}, [], []
        self.agent = Agent(
            "agent",
            FunctionModel(self.answer),
            tools=TOOLS,
            keys=list(KEYS.values()),
            compaction=Compaction(tokens=60, keep=2),
        )
        self.open()

    def open(self):
        self.rt = Runtime(self.path, [self.agent], observers=[self], close_timeout=0).open()

    async def answer(self, request):
        self.requests.append(request)
        script = self.scripts[request.run_id]
        if request.iteration >= len(script):
            return "Done."
        return Reply("Working.", [Call(name) for name in script[request.iteration]])

    def committed(self, state, events, time):
        self.live.append((state.id, events[-1], time, values(state)))

    def entering(self, *_):
        pass

    left = entering

    @rule(script=scripts, thread=st.sampled_from([None, "ann", "bo"]))
    def start(self, script, thread):
        run_id = RunId.of(str(len(self.scripts)))
        self.scripts[run_id] = script
        self.rt.start(self.agent, json.dumps(script), run_id=run_id, thread=thread)

    @precondition(lambda self: self.scripts)
    @rule(place=st.integers(0, 99), action=st.sampled_from(["cancel", "send", "wait"]))
    def meddle(self, place, action):
        handle = self.rt.get(list(self.scripts)[place % len(self.scripts)])
        with suppress(AlreadyDecided):
            getattr(handle, action)(*["Hurry."] * (action == "send"))

    @rule(yes=st.booleans())
    def decide(self, yes):
        for item in self.rt.log.pending()[-1:]:
            with suppress(AlreadyDecided):
                if item.kind == "approval":
                    (self.rt.approve if yes else self.rt.reject)(item.id, by="bo")
                else:
                    self.rt.settle(item.id, by="bo", **{"result" if yes else "error": "settled"})

    @rule()
    def restart(self):
        self.rt.close()
        self.open()

    @invariant()
    def every_request_is_sendable(self):
        while self.requests:
            assert_sendable(self.requests.pop().messages)

    def teardown(self):
        try:
            for run_id in self.scripts:
                while not self.rt.get(run_id).wait().reason:
                    self.decide(yes=True)
            self.rt.close()
            self.every_request_is_sendable()
            with closing(open_store(self.path, create=False)) as store:
                self.compare_with_rebuilt(store)
        finally:
            self.rt.close()
            self.folder.cleanup()

    def compare_with_rebuilt(self, store):
        loader, rows, carts = Loader(store), {}, Counter()
        for run_id, last, time, live in self.live:
            timeline = timeline_of(store.read(run_id.bytes))
            end = [(record.time, events[-1]) for record, events in timeline].index((time, last))
            assert values(fold_run(run_id, timeline[: end + 1], loader)) == live
        for run_id in self.scripts:
            state = fold_run(run_id, timeline_of(store.read(run_id.bytes)), loader)
            rows |= run_rows(state)
            assert_sendable(state.messages)
            counted = [message.text for message in state.messages].count("counted")
            carts[state.start.thread or run_id] += counted
            assert read_key(state, Total) == counted
            if state.has_turn:
                assert len(read_key(state, Cart).items) == carts[state.start.thread or run_id]
        stored = dict(store.rows(b"", b"\xff", 10**6))
        assert {key: row for key, row in stored.items() if key[:1] in b"lpr"} == rows


TestP4AndP7 = Machine.TestCase
TestP4AndP7.settings = settings(max_examples=30, stateful_step_count=20)
