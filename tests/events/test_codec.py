import json
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold import InvalidInput, RunId, StepId
from refold.events import codec
from refold.events.ids import derive
from refold.events.run import Changes, ToolFinished, TurnBegan, Update

any_text = st.text(st.characters())
any_value = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(any_text, inner),
    max_leaves=10,
)


@given(any_text, any_value)
def test_a_storable_event_is_strict_json_and_reads_back_equal(text, value):
    event = codec.storable(ToolFinished(0, 0, text, 1, changes=Changes((Update("key", value),))))
    body = codec.encode([event])
    assert codec.decode(body) == [event]
    assert json.loads(body, parse_constant=pytest.fail)[0]["type"] == "tool_finished"


@pytest.mark.parametrize("content", [None, 7, "\ud800", object()])
def test_an_event_that_would_not_decode_again_is_refused(content):
    with pytest.raises(InvalidInput, match="would not decode again"):
        codec.encode([ToolFinished(0, 0, content, 1)])


@pytest.mark.parametrize(
    "body", [b'[{"type":"teleported"}]', b'[{"type":"run_paused","why":1}]', b"[" * 9999]
)
def test_an_event_or_a_field_from_a_newer_release_is_refused(body):
    with pytest.raises(codec.UnreadableRecord, match="newer release"):
        codec.decode(body)


def test_ids_keep_their_types_and_their_derivations():
    run = RunId.of("ticket-42", "acme")
    assert type(codec.decode(codec.encode([TurnBegan(run)]))[0].previous) is RunId
    assert not isinstance(StepId.of(run, 0), RunId)
    assert str(RunId.of("t0", "acme")) == "a1f3283f-982e-8d85-a158-06b2a0c371cb"
    assert run == RunId.of(str(run)) == RunId.of(UUID(int=run.int), "zenith")
    assert RunId.of(run.hex, "acme") != RunId.of(run.hex, "zenith")
    assert derive("x", "ab", "c") != derive("x", "a", "bc")
