"""The page of one run. Served, it shows a part of one section; as a file, the whole of each."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct

from refold.events.errors import NotFound, RefoldError
from refold.events.ids import RunId
from refold.ouroboros.lineage import PROMPT_NAME, lineage_of
from refold.projections.builtin import BUILTIN_KEYS
from refold.projections.loading import RunErased, Timeline, timeline_of
from refold.projections.log import Log, RunName, reader_of
from refold.store.interface import DamagedLog
from refold.viewer import requests, states
from refold.viewer.drawing import draw
from refold.viewer.outline import Outliner
from refold.viewer.reading import Run, Window, read_run
from refold.viewer.rendering import render, url
from refold.viewer.timeline import bars_of

STEPS, MESSAGES, ROWS = 50, 200, 100
"""To a served page."""
Values = dict[str, Any]


class Wanted(Struct, frozen=True):
    """The part of a run that an address names."""

    tab: str = "overview"
    page: int | None = None
    step: int = 0
    record: int | None = None
    """Among the run's own, from 1."""


def _window(wanted: Wanted | None, size: int, total: int) -> Window:
    return Window.at((wanted.page or 1) if wanted else None, size, total)


class Sections:
    """The values of each section's template. Without `wanted`, nothing is left out."""

    def __init__(self, run: Run, wanted: Wanted | None, keys: states.Keys) -> None:
        self._run, self._wanted, self._keys = run, wanted, keys

    def overview(self) -> Values:
        window = _window(self._wanted, STEPS, len(self._run.trace.steps))
        nodes = list(Outliner(self._link, whole=self._wanted is None).outline(self._run, window))
        return {"window": window, "drawing": draw(nodes), "bars": bars_of(nodes)}

    def lineage(self) -> Values:
        return {"lineage": lineage_of(self._run.log, self._run.id)}

    def transcript(self) -> Values:
        messages = self._run.state.messages
        steps = {index: step for step, index in self._replies.items()}
        return {
            "window": _window(self._wanted, MESSAGES, len(messages)),
            "all": messages,
            "steps": steps,
        }

    def requests(self) -> Values:
        run, wanted = self._run, self._wanted
        if wanted is None:
            return {"additions": list(requests.additions(run))}
        if not run.state.steps:
            return {"additions": []}
        step = Window.at(wanted.step + 1, 1, run.state.steps)
        request = run.log.request(run.id, step.start)
        total = len(request.messages)
        window = Window.at(wanted.page or total, MESSAGES, total)  # its latest messages first
        parts = requests.parts_of(request)
        return {"step": step, "request": request, "parts": parts, "window": window}

    def state(self) -> Values:
        run, total = self._run, len(self._run.timeline)
        place = Window.at((self._wanted and self._wanted.record) or total, 1, total)
        history = None
        if self._wanted is None:
            history = [(states.caption(run, n), made) for n, made in enumerate(states.edits(run))]
        shown = states.keys_at(run, self._keys, place.start)
        caption = states.caption(run, place.start)
        return {"place": place, "caption": caption, "shown": shown, "history": history}

    def record(self) -> Values:
        record = self._run.log.record(self._run.id)
        lists = record.command_outcomes, record.provider_attempts, record.interactions
        return {
            "record": record,
            "window": _window(self._wanted, ROWS, max(map(len, (*lists, record.outbox)))),
            "policies": {each.command_ref: each for each in record.policy_decisions},
        }

    def events(self) -> Values:
        timeline = self._run.timeline
        return {"window": _window(self._wanted, ROWS, len(timeline)), "timeline": timeline}

    @cached_property
    def _replies(self) -> dict[int, int]:
        """Where each step's reply stands in the transcript."""
        places = {id(each.parts): index for index, each in enumerate(self._run.state.messages)}
        replies = filter(None, (step.reply for step in self._run.trace.steps))
        return {r.step: places[id(r.parts)] for r in replies if r.parts and id(r.parts) in places}

    def _link(self, run_id: RunId, step: int | None) -> str | None:
        if run_id != self._run.id:
            return url("run", id=run_id) if self._wanted else None
        if step not in self._replies:
            return None
        index = self._replies[step]
        page = url("run", id=run_id, tab="transcript", page=index // MESSAGES + 1)
        return f"{page if self._wanted else ''}#message-{index + 1}"


TABS: dict[str, tuple[str, Callable[[Sections], Values]]] = {
    "overview": ("Overview", Sections.overview),
    "transcript": ("Transcript", Sections.transcript),
    "requests": ("Requests", Sections.requests),
    "state": ("State", Sections.state),
    "record": ("Replay record", Sections.record),
    "events": ("Events", Sections.events),
}


def run_page(
    log: Log, run_id: RunId, wanted: Wanted | None = None, keys: states.Keys = BUILTIN_KEYS
) -> tuple[str, Values]:
    """A template and its values."""
    try:
        run = read_run(log, run_id)
    except RunErased:
        return "erased", {"run_id": run_id}
    except NotFound:
        raise
    except RefoldError as error:
        sound = _sound_records(log, run_id, error)
        window = _window(wanted, ROWS, len(sound))
        events = {"window": window, "timeline": sound}
        return "damaged", {"run_id": run_id, "problem": str(error), "section": events}
    tabs, lineage = TABS, None
    if any(name == PROMPT_NAME for name, _ in run.summary.prompts):
        tabs = {"overview": TABS["overview"], "lineage": ("Lineage", Sections.lineage)} | TABS
        with suppress(RefoldError):  # its own section says what is wrong
            lineage = lineage_of(log, run_id)
    titles = {name: title for name, (title, _) in tabs.items()}
    if wanted is not None and wanted.tab not in titles:
        raise NotFound(f"a run's page has no section {wanted.tab!r}")
    sections, shown = Sections(run, wanted, keys), {}
    for name in titles if wanted is None else [wanted.tab]:
        try:
            shown[name] = tabs[name][1](sections)
        except RefoldError as error:  # such as damage in an earlier turn, which only some need
            shown[name] = {"problem": str(error)}
    values = {"run": run, "titles": titles, "sections": shown, "pending": list(run.pending())}
    return "run", {"run_id": run_id, "lineage": lineage, **values}


def _sound_records(log: Log, run_id: RunId, error: RefoldError) -> Timeline:
    if isinstance(error, DamagedLog) and (bad := error.position) is not None:
        with suppress(RefoldError):
            log.run(run_id)  # it is this account's
            return timeline_of(
                [r for r in reader_of(log).store.read(run_id.bytes) if r.position < bad]
            )
    return []


def standalone_page(log: Log, run_id: RunName) -> str:
    """A run's page as one file that needs no server and loads nothing."""
    template, values = run_page(log, reader_of(log).id_of(run_id))
    return render(template, **values, site=None)
