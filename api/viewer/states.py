"""State keys as lines of text: at one position, or as their edits from position to position."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from refold.events.display import safe
from refold.events.errors import InvalidInput
from refold.projections.builtin import BUILTIN_KEYS, DerivedKey, read_key
from refold.projections.keys import StateKey, Trail
from refold.projections.loading import fold_run
from refold.projections.log import reader_of
from refold.projections.state import RunState
from refold.viewer.reading import Run, shared_start
from refold.viewer.rendering import compact, pretty

Keys = Mapping[str, type[StateKey[Any, Any]]]
Edit = tuple[str, int, int, list[str]]
"""In a key's lines: where, how many to take out, and what to put there."""


class Shown(Struct, frozen=True):
    name: str
    lines: list[str]
    note: str = ""
    changed: bool = False


def caption(run: Run, index: int) -> str:
    record, events = run.timeline[index]
    return f"After record {record.position:,}: {', '.join(dict.fromkeys(e.tag for e in events))}"


def keys_at(run: Run, keys: Keys, index: int) -> list[Shown]:
    """The keys just after one of the run's records. Users' keys come first."""
    loader, before = reader_of(run.log).loader, {}
    state = fold_run(run.id, run.timeline[:index], loader) if index else None
    if state is not None:
        before = {name: _show(state, name, keys).lines for name in _names(state, keys)}
    state = fold_run(run.id, run.timeline[index : index + 1], loader, state)
    shown = (_show(state, name, keys) for name in _names(state, keys))
    return [
        Shown(key.name, key.lines, key.note, key.lines != before.get(key.name)) for key in shown
    ]


def edits(run: Run) -> Iterator[list[Edit]]:
    """For each record, what it changes: whole values would grow with the square of the run."""
    state, lines, trails = None, dict[str, list[str]](), dict[str, Trail | None]()
    for entry in run.timeline:
        state = fold_run(run.id, [entry], reader_of(run.log).loader, state)
        made: list[Edit] = []
        for name in _names(state, BUILTIN_KEYS):
            key, trail, old = BUILTIN_KEYS.get(name), state.trails.get(name), lines.get(name, [])
            if trail is not None and trails.get(name) is trail:
                continue
            if key is None and (added := _since(trail, trails.get(name))) is not None:
                made.append((name, len(old), 0, added))
                lines.setdefault(name, []).extend(added)
            elif (new := _show(state, name, BUILTIN_KEYS).lines) != old:
                made.append(_edit(name, old, new))
                lines[name] = new
            trails[name] = trail
        yield made


def _names(state: RunState, keys: Keys) -> list[str]:
    """A built-in key that takes updates is left out until it has had one."""
    always = (n for n, key in keys.items() if n not in BUILTIN_KEYS or issubclass(key, DerivedKey))
    return sorted({*always, *state.trails}, key=lambda name: (name in BUILTIN_KEYS, name))


def _show(state: RunState, name: str, keys: Keys) -> Shown:
    note = "raw updates"
    if (key := keys.get(name)) is not None:
        try:
            return Shown(name, safe(pretty(key.encode(read_key(state, key)))).split("\n"))
        except InvalidInput as error:
            note = f"raw updates, because {error}"
    trail = state.trails.get(name)
    if trail is None:
        return Shown(name, [], note)
    saved = trail.save()
    start = [] if saved.value is None else [safe(f"from {saved.value}")]
    return Shown(name, start + [safe(compact(update)) for update in saved.updates], note)


def _since(trail: Trail | None, earlier: Trail | None) -> list[str] | None:
    """The updates that lead from an earlier trail to this one, if any do."""
    updates = []
    while trail is not earlier:
        if trail is None or isinstance(link := trail._link, bytes):
            return None
        trail, update = link
        updates.append(safe(compact(update)))
    return updates[::-1]


def _edit(name: str, old: list[str], new: list[str]) -> Edit:
    start = shared_start(old, new)
    end = shared_start(old[start:][::-1], new[start:][::-1])
    return name, start, len(old) - start - end, new[start : len(new) - end]
