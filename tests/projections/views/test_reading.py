import asyncio
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold import InvalidInput, NotFound, Runtime, ToolContext, open_log, sender, tool, views
from refold.events.codec import EVENT_TYPES
from refold.projections.views import folding, reading, selecting
from refold.views import (
    DeliveryQueued,
    ModelReplied,
    RunFinished,
    RunStarted,
    SendEnded,
    TurnQueued,
    View,
    check,
    projection,
    rebuild,
)
from tests.projections.views.support import (
    agent,
    contents,
    count_words,
    counting,
    read,
    say,
    stored,
    until,
    words,
    words_by_run,
    words_by_thread,
)
from tests.support import calling, scripted


def test_a_read_reflects_every_run_that_was_acknowledged_before_it(anywhere):
    with Runtime(anywhere, projections=[words]) as rt:
        for count in range(1, 60):
            rt.run(agent, "one")
            assert View(rt.log, words).get("one") == count


def test_a_reader_needs_no_runtime_and_writes_nothing(anywhere):
    say(anywhere, "a b", projections=[words])
    say(anywhere, "b c")
    before = stored(anywhere)
    assert read(anywhere, words) == {"a": 1, "b": 2, "c": 1}
    assert read(anywhere, counting("never built")) == {"a": 1, "b": 2, "c": 1}
    assert stored(anywhere) == before


def test_a_worker_that_commits_in_the_middle_of_a_read_makes_nothing_count_twice(
    location, monkeypatch
):
    say(location, "a", projections=[words])
    say(location, "a", "a")
    real = folding.Folder.fold_batch

    def overtaken(folder, until):
        monkeypatch.setattr(folding.Folder, "fold_batch", real)
        say(location, projections=[words])
        real(folder, until)

    monkeypatch.setattr(folding.Folder, "fold_batch", overtaken)
    assert read(location, words) == {"a": 3}


def test_a_reader_far_behind_a_worker_that_has_stopped_goes_on_alone(location, monkeypatch):
    say(location, "a", projections=[words])
    say(location, "a")
    monkeypatch.setattr(reading, "FAR_BEHIND", 0)
    monkeypatch.setattr(reading, "BATCH_SECONDS", 0.01)
    monkeypatch.setattr(folding, "BATCH_RECORDS", 1)
    real = folding.Folder.fold_batch

    def stop(done, total):
        if done:
            raise TimeoutError

    def overtaken(folder, until):
        monkeypatch.setattr(folding.Folder, "fold_batch", real)
        with pytest.raises(TimeoutError):
            rebuild(location, newer, progress=stop)
        real(folder, until)

    newer = counting(version=2)
    monkeypatch.setattr(folding.Folder, "fold_batch", overtaken)
    assert read(location, newer) == {"a": 2}


def test_p9_accounts_share_no_rows_by_default(anywhere):
    say(anywhere, "shared secret", account="acme", projections=[words])
    say(anywhere, "shared", account="globex")
    say(anywhere, "shared nobody's")
    assert read(anywhere, words, "globex") == {"shared": 1}
    with open_log(anywhere) as log:
        everything = View(log, words).scan("shared")
        assert {(row.account, row.value) for row in everything} == {
            ("acme", 1), ("globex", 1), (None, 1),
        }  # fmt: skip
        assert View(log, words).get("secret") is None
        globex = View(log.for_account("globex"), words)
        for row in everything:
            for reverse in (False, True):
                assert {each.account for each in globex.scan(after=row, reverse=reverse)} <= {
                    "globex"
                }


def test_p9_a_view_of_all_accounts_and_anothers_run_are_refused_to_an_account(location):
    (theirs,) = say(location, "a", account="acme")
    say(location, "a", account="globex")
    assert read(location, counting(per="log")) == {"a": 2}
    with pytest.raises(InvalidInput, match="all accounts"):
        read(location, counting(per="log"), "globex")
    with pytest.raises(NotFound):
        read(location, words_by_run, "globex", run_id=theirs)


def test_runs_and_threads_can_have_views_of_their_own(location):
    first, _ = say(location, "a", "a b", thread="ann", account="acme")
    say(location, "a", thread="ann", account="globex")
    say(location, "c", run_id="alone", account="acme")
    assert read(location, words_by_thread, "acme", thread="ann") == {"a": 2, "b": 1}
    assert read(location, words_by_thread, run_id=first) == {"a": 2, "b": 1}
    assert read(location, words_by_thread, "acme", run_id="alone") == {"c": 1}
    assert read(location, words_by_run, run_id=first) == {"a": 1}
    with open_log(location, account="acme") as log:
        view = View(log, words_by_run)
        rows = view.scan()
        assert [row.key for row in rows] == ["a", "a", "b", "c"]
        assert (rows[0].run_id, rows[0].thread, rows[0].account) == (first, "ann", "acme")
        assert view.scan(after=rows[0], limit=2) == rows[1:3]
        with pytest.raises(InvalidInput, match="run_id"):
            view.get("a")


def test_a_fold_is_told_the_run_of_events_in_other_streams_too(location, monkeypatch):
    @tool
    def notify(ctx: ToolContext) -> None:
        """Notify."""
        ctx.enqueue("mail", "hi")

    kinds = [RunStarted, TurnQueued, DeliveryQueued, SendEnded, RunFinished]

    @projection("origins", events=kinds, value=tuple[str, str, str, str, int, str])
    def origins(view, event, at):
        view[event.tag] = str(at.run_id), at.thread, at.account, at.agent, at.position, str(at.time)

    mail = sender("mail")(lambda message: None)
    with Runtime(location, senders=[mail]) as rt:
        notifier = scripted(calling("notify"), "done", tools=[notify])
        run_id = rt.run(notifier, "go", thread="ann", account="acme").run_id
        until(lambda: rt.log.outbox(status="completed"))
        last = rt.log.events(run_id)[-1]
    found = read(location, origins)
    assert len(found) == len(kinds)
    assert {each[:4] for each in found.values()} == {(str(run_id), "ann", "acme", "agent")}
    assert found["run_finished"][4:] == (last.position, str(last.time))
    monkeypatch.setattr(selecting, "REMEMBERED_RUNS", -1)
    monkeypatch.setattr(folding, "PAGE", 1)
    assert read(location, origins) == found


def test_text_that_looks_like_an_event_is_not_one(location):
    say(location, '{"type":"model_replied"} "model_replied"')
    replies = projection("replies", events=[ModelReplied])(
        lambda view, event, at: view.__setitem__("n", view.get("n", 0) + 1)
    )
    assert read(location, replies) == {"n": 1}


@dataclass
class Seen:
    texts: list[str] = field(default_factory=list)


def test_values_are_typed_and_a_change_in_place_is_kept_wherever_batches_end(location, monkeypatch):
    @projection("seen", events=[RunStarted], value=Seen)
    def seen(view, event, at):
        text = event.input[0].text
        view.setdefault("all", Seen()).texts.append(text)
        if text == "b":
            view["copy"] = view["all"]
            del view["a"]
        else:
            view[text] = Seen()

    say(location, "a", "b", "c")
    rebuild(location, seen)
    expected = {"all": Seen(["a", "b", "c"]), "copy": Seen(["a", "b"]), "c": Seen()}
    assert read(location, seen) == expected
    monkeypatch.setattr(folding, "BATCH_RECORDS", 1)
    assert check(location, seen).differences == 0


KEYS = st.builds(
    str.__add__,
    st.sampled_from(["", "x" * 122, "x" * 124, "é" * 70, "x" * 3000]),
    st.text("ab\n\0é\ud800😀", max_size=3),
)


@settings(max_examples=25)
@given(st.lists(KEYS, max_size=12), st.lists(KEYS, max_size=12), KEYS, KEYS, KEYS, st.booleans())
def test_any_keys_scan_in_order_across_stored_rows_and_the_tail(
    new_location, early, late, prefix, start, stop, reverse
):
    @projection("keys", events=[RunStarted], value=int)
    def toggled(view, event, at):
        for key in early if event.input[0].text == "early" else late:
            if view.pop(key) is None:
                view[key] = len(key)

    location = new_location()
    say(location, "early")
    rebuild(location, toggled)
    say(location, "late")
    kept = sorted({key for key in early + late if (early + late).count(key) % 2}, reverse=reverse)
    with open_log(location) as log:
        view = View(log, toggled)
        for key in early + late:
            assert view.get(key) == (len(key) if key in kept else None)
        assert [row.key for row in view.scan(prefix, reverse=reverse)] == [
            key for key in kept if key.startswith(prefix)
        ]
        assert [row.key for row in view.scan(start=start, stop=stop, reverse=reverse)] == [
            key for key in kept if start <= key < stop
        ]
        rows = []
        while page := view.scan(after=rows[-1] if rows else None, limit=2, reverse=reverse):
            rows += page
        assert [row.key for row in rows] == kept


def test_views_can_be_awaited(location):
    async def main():
        async with Runtime(location, projections=[words]) as rt:
            await rt.arun(agent, "a b")
            view = View(rt.log, words)
            assert await view.aget("a") == 1
            assert [row.key for row in await view.ascan(limit=1, reverse=True)] == ["b"]
            assert contents(rt.log, words) == {"a": 1, "b": 1}

    asyncio.run(main())


async def _awaited(view, event, at):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ""}, "name"),
        ({"name": "runs"}, "built-in"),
        ({"version": "2"}, "whole number"),
        ({"per": "day"}, "per"),
        ({"events": []}, "list of event types"),
        ({"events": RunStarted}, "list of event types"),
        ({"events": ["run_started"]}, "not one of the event types"),
        ({"value": str | bytes}, "cannot hold"),
        ({"fold": _awaited}, "plain function"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(options, message):
    options = {"name": "words", "events": [RunStarted], "fold": count_words} | options
    fold = options.pop("fold")
    with pytest.raises(InvalidInput, match=message):
        projection(**options)(fold)


def test_every_event_of_a_run_can_be_imported_from_refold_views():
    wanted = {kind.__name__ for kind in EVENT_TYPES.values()} - {"AgentDefined"}
    assert wanted <= set(views.__all__)
