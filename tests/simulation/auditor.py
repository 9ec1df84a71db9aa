"""The promises, checked at every commit and at every call that leaves the runtime."""

from collections import Counter

from msgspec.structs import asdict, replace

from refold.actors.audit.replaying import check, replay_log
from refold.events import codec
from refold.events import run as ev
from refold.events.ids import RunId
from refold.events.messages import Reasoning
from refold.events.outbox import DeliveryQueued, SendStarted
from refold.projections.compaction import SUMMARY_PROMPT
from refold.projections.effects import idempotency_key
from refold.projections.fold import begin, fold
from refold.projections.index import run_rows
from refold.projections.keys import value_of
from refold.projections.loading import Loader
from refold.projections.log import Log
from refold.projections.outbox import begin_delivery, delivery_rows, fold_delivery
from refold.projections.request import request_of
from refold.projections.steering import ActiveAgentKey
from refold.projections.turns import case_stream
from refold.store.anchors import anchor
from refold.store.interface import ERASURES
from refold.store.verify import verify
from tests.simulation.cast import Count, Tally
from tests.simulation.memory import MemoryStore

KEYS = {key.KEY: key for key in (Count, Tally, ActiveAgentKey)}


class Outside:
    """The remote systems: what really happened, whatever the log says."""

    def __init__(self):
        self.effects = Counter()
        self._looked_up, self._called_off = {}, {}

    def apply(self, process, key, attempt):
        if attempt <= self._called_off.get(key, 0):
            return False
        # No runtime can stop a process that has lost its claims and does not know it yet.
        if process.is_past_its_claims and attempt <= self._looked_up.get(key, 0):
            return False
        self.effects[key] += 1
        return True

    def look_up(self, key, attempt):
        self._looked_up[key] = max(attempt, self._looked_up.get(key, 0))
        return key in self.effects

    def call_off(self, key, attempt):
        """What a careful person does before settling: make sure that it cannot happen later."""
        self._called_off[key] = max(attempt, self._called_off.get(key, 0))
        return key in self.effects


def picture(state):
    """A state as a value that can be compared, and that later events leave alone."""
    history = state.history
    return replace(
        state,
        messages=tuple(state.messages),
        history=(history.head, tuple(history.tail), history.frame, history.bound),
        trails={name: value_of(KEYS[name], trail) for name, trail in state.trails.items()},
        decisions=dict(state.decisions),
    )


def is_sendable(messages):
    expected = []
    for message in messages:
        if message.role != "tool":
            if expected:
                return False
            expected = [call.id for call in message.calls]
        elif not expected or message.parts[0].call_id != expected.pop(0):
            return False
    return not expected


class Auditor:
    def __init__(self, world):
        self._world, self._disk = world, world.disk
        self._store = MemoryStore(world.disk)
        self._loader = Loader(self._store)
        self.runs, self.deliveries = {}, {}
        """Each stream's state, folded from the bytes of its records, as they commit."""
        self.erased, self.events = {}, {}
        self.replies = {}
        self.subjects = {}
        """The key and attempt that each pending item is about."""
        self.tags = Counter()
        self._intents = Counter()
        """What the log has allowed to start, less what has started."""
        self._requests, self._answers, self._approved = {}, {}, {}
        self._once = set()
        self._anchor = None

    def expect(self, holds, problem):
        if not holds:
            self._world.scheduler.fail(problem)

    def knows(self, agents):
        for agent in agents:
            self._loader.know(agent.recorded)

    # Commits

    def committed(self, process, plan):
        for stream, head in plan.heads.items():
            if head.erased:
                self.erased[stream] = self.runs.pop(stream, None) or self.deliveries.pop(stream, 0)
        for record in plan.records:
            if record.stream != ERASURES:
                self._read(process, record)
        if self._anchor is None and self._world.scheduler.chance(0.02):
            self._anchor = anchor(self._store)

    def _read(self, process, record):
        stream, time = record.stream, record.time
        for event in codec.decode(record.body):
            self.tags[event.tag] += 1
            self.events.setdefault(stream, []).append(event)
            if state := self.runs.get(stream):
                self._before(process, state, event, time)
                calls, answered = state.calls, state.answered
                fold(state, event, time, self._loader)
                self._after(state, event)
                if state.answered > answered and calls[answered].tool is not None:
                    key = idempotency_key(state.id, state.steps - 1, answered)
                    self._answers[key] = state.calls[answered].result
            elif row := self.deliveries.get(stream):
                row = self.deliveries[stream] = fold_delivery(row, event, time)
                if type(event) is SendStarted:
                    self._intents[stream, event.attempt] += 1
                if row.item:
                    self.subjects[row.item.id] = row.idempotency_key, row.attempt_count
            elif type(event) is ev.RunStarted:
                self.runs[stream] = begin(RunId(bytes=stream), event, time, self._loader)
            elif type(event) is DeliveryQueued:
                self.deliveries[stream] = begin_delivery(event, time)
        if process is not None and stream in self.runs:
            process.pictures[stream, time] = picture(self.runs[stream])

    def _before(self, process, state, event, time):
        try:
            check(state, event, time)
        except Exception as error:
            self.expect(False, f"P5: {event} of run {state.id} does not replay: {vars(error)}")
        if isinstance(event, ev.Decision):
            owner = getattr(self._disk.replaced[state.id.bytes], "owner", 0)
            rightful = owner in (0, process.number)
            self.expect(rightful, f"P3: {process} decides in a run that process {owner} holds")
        if type(event) is ev.Decided and event.choice == "approve":
            item = state.items[event.item]
            self._approved[state.id, state.steps - 1, item.call] = item.shown

    def _after(self, state, event):
        stream = state.id.bytes
        match event:
            case ev.StepStarted() | ev.StepRetried():
                self._intents[stream, "model", event.step] += 1
                request = request_of(state, state.step)
                self._requests[state.id, event.step] = replace(
                    request, messages=list(request.messages)
                )
            case ev.CompactionStarted():
                self._intents[stream, "summary"] = float("inf")  # it is asked again with no event
            case ev.ToolStarted():
                self._intents[stream, event.step, event.call, event.attempt] += 1
            case ev.OutcomeUnknown(item, call):
                key = idempotency_key(state.id, state.steps - 1, call)
                self.subjects[f"{state.id}:{item}"] = key, state.calls[call].attempt
            case ev.CaseOpened():
                items = (
                    item.shown for other in self.runs.values() for item in other.items.values()
                )
                doubted = any(item.kind == "unknown_outcome" and item.case for item in items)
                self.expect(not doubted, "cases: one is opened while an effect on it is in doubt")
            case ev.TurnBegan():
                place = state.start.account, state.start.thread
                rivals = [
                    other
                    for other in self.runs.values()
                    if other.start.ticket and (other.start.account, other.start.thread) == place
                ]
                # The run before it finishes in this same commit, and its record comes first.
                busy = [other for other in rivals if other.has_turn and not other.finished]
                self.expect(len(busy) == 1, f"threads: {len(busy)} runs have the turn")
            case ev.RunFinished():
                history = state.history
                self.expect(is_sendable([*history.head, *history.tail]), "P7: a call is left open")
                self.expect(not state.live_children, "a sub-agent outlives its parent")
                self.expect(not (state.has_turn and state.inbox), "a message was never read")

    def compare_live(self, process, state, time):
        rebuilt, live = process.pictures.get((state.id.bytes, time)), picture(state)
        if rebuilt is None:
            self.expect(False, f"P1: {process} took an append to {state.id} to be on disk")
        elif live != rebuilt:
            names = [
                name for name, value in asdict(live).items() if value != getattr(rebuilt, name)
            ]
            self.expect(False, f"P4: live and rebuilt state of {state.id} differ in {names}")

    # What leaves the runtime

    def _start(self, process, what, intent):
        """Says whether the stream is still this process's, so that more can be asked of it."""
        self._world.note(process, f"starts {what}")
        self._intents[intent] -= 1
        if self._intents[intent] < 0:
            self.expect(False, f"P1: {process} starts {what}, with no record of that on disk")
            return False
        if process.is_past_its_claims or intent[0] in self.erased:
            return False
        holder = self._disk.heads[intent[0]].owner
        self.expect(holder == process.number, f"P3: {process} starts {what}, held by {holder}")
        return True

    def model_begins(self, process, request):
        run_id, step = request.run_id, request.iteration
        if request.prompt == SUMMARY_PROMPT:
            self._start(process, "a summary", (run_id.bytes, "summary"))
            return
        what = f"the model call of step {step} of {run_id}"
        if self._start(process, what, (run_id.bytes, "model", step)):
            recorded = self.runs[run_id.bytes].step
            fresh = recorded.iteration == step and recorded.reply is None
            self.expect(fresh, f"P2: {what} has its reply already")
        messages = list(request.messages)
        same = replace(request, messages=messages) == self._requests.get((run_id, step))
        self.expect(same, f"P5: the log does not yield the request of {what}")
        self.expect(is_sendable(messages), f"P7: the history of {what} is not sendable")
        for message in messages:
            if message.role == "assistant" and not message.incomplete:
                first = message.parts[0]
                intact = type(first) is Reasoning and self.replies[first.text] == message.parts
                self.expect(intact, f"P7: a reply has changed in {what}")
        if run_id.bytes not in self.erased and not self._world.is_erasing:
            for secret in self._secrets():
                self.expect(secret not in repr(messages), f"P6: {what} has erased content")

    def tool_begins(self, process, ctx):
        call, place = ctx._call, (ctx.run_id, ctx.iteration, ctx._call.index)
        what = f"attempt {ctx.attempt} of {call.proposal.name} {place[1:]} of {ctx.run_id}"
        if call.tool.effect == "once":
            self._once.add(ctx.idempotency_key)
        if self._start(process, what, (ctx.run_id.bytes, *place[1:], ctx.attempt)):
            self.expect(ctx.idempotency_key not in self._answers, f"P2: {what} has its result")
        large = call.proposal.name == "refund" and '"cents": 2' in call.arguments
        fork = call.acts and self._world.is_cautious(ctx._state)
        if call.proposal.name == "burn" or large or fork:
            shown = self._approved.get(place)
            self.expect(shown is not None, f"approvals: nobody approved {what}")
            self.expect(
                not shown or shown.case == call.case, f"approvals: the case of {what} moved"
            )

    def case_is_current(self, ctx):
        if ctx.run_id.bytes in self.runs:
            revision = self._store.head(case_stream(ctx.account, "order", ctx.case.id))
            self.expect(revision == ctx.case.revision, "cases: an effect on a stale revision")

    def send_begins(self, process, delivery):
        if delivery.destination == "mail":
            self._once.add(delivery.idempotency_key)
        what = f"attempt {delivery.attempt_count} of delivery {delivery.outbox_id}"
        self._start(process, what, (delivery.outbox_id.bytes, delivery.attempt_count))

    def effects_are_single(self):
        for key in self._once:
            self.expect(self._world.outside.effects[key] < 2, f"P2: the effect {key} was repeated")

    def _secrets(self):
        starts = [state.start for state in self.erased.values() if hasattr(state, "start")]
        return [start.input[0].text for start in starts if start.input and not start.parent]

    # When all is quiet

    def conclude(self, thoroughly):
        self.effects_are_single()
        self._check_nothing_is_stuck()
        self._check_the_log_tells_the_truth()
        rows = {}
        for derived in (
            *map(run_rows, self.runs.values()),
            *map(delivery_rows, self.deliveries.values()),
        ):
            rows |= derived
        stored = {key: value for key, value in self._disk.rows.items() if key[:1] != b"t"}
        self.expect(rows == stored, "P4: the index is not the fold of the log")
        verdict = verify(self._store, anchor=self._anchor)
        self.expect(verdict.ok, f"P6: {verdict.problem}")
        for secret in map(str.encode, self._secrets()):
            left = any(secret in record.body for record in self._disk.records)
            self.expect(not left, "P6: erased content is still in the log")
        if thoroughly and self._world.scheduler.failure is None:
            self._read_it_all_again()

    def _check_nothing_is_stuck(self):
        for state in self.runs.values():
            self.expect(state.finished, f"stuck: {state.id} is {state.status} {state.waiting_on}")
            self.expect(not state.items, f"stuck: {state.id} has an item that nobody can decide")
        for row in self.deliveries.values():
            self.expect(row.completed_at, f"stuck: delivery {row.outbox_id} is {row.status}")
        for head in self._disk.heads.values():
            self.expect(not head.owner and not head.wake, f"stuck: {head} is held or due")
        self.expect(all(key[:1] != b"q" for key in self._disk.keys), "stuck: a turn is left")

    def _check_the_log_tells_the_truth(self):
        effects = self._world.outside.effects
        for key, result in self._answers.items():
            unsure = result.text.startswith(("Outcome unknown", "Its result is withheld"))
            if key in self._once and not unsure:
                told = f"P2: the model was told {result.text!r} of {effects[key]} effects ({key})"
                self.expect(result.is_error != (key in effects), told)
        for row in self.deliveries.values():
            count = effects[row.idempotency_key]
            if row.status == "completed" or row.destination == "mail":
                told = f"P2: delivery {row.outbox_id} is {row.status} after {count} effects"
                self.expect((row.status == "completed") == (count > 0), told)

    def _read_it_all_again(self):
        """Through the public readers, each of which folds in a way of its own."""
        log = Log(self._loader)
        replays = replay_log(self._loader, None)
        self.expect(replays.ok, f"P5: {replays.failures[:1]}")
        for state in self.runs.values():
            self.expect(log.messages(state.id) == state.messages, "P4: the transcript differs")
            log.graph(state.id)
            log.record(state.id)
        for (run_id, step), request in self._requests.items():
            if run_id.bytes in self.runs:
                self.expect(log.request(run_id, step) == request, "P5: a request differs")
