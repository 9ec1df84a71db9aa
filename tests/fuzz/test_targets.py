"""Every target, without atheris: on its corpus, on seeded changes of that, and on what it found."""

import json
from random import Random
from uuid import UUID

import pytest

from tests.fuzz.mutating import Mutator, change_bytes
from tests.fuzz.targets import TARGETS

CHANGES = 150


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_copes_with_its_corpus_and_with_changes_of_it(name):
    function, corpus = TARGETS[name]
    inputs, random = corpus(), Random(0)
    mutate = Mutator(inputs)
    for data in inputs:
        function(data)
    for _ in range(CHANGES // 5 if name == "transcript" else CHANGES):
        data = random.choice(inputs)
        function(random.choice((mutate, mutate, change_bytes))(data, random) or data[:-1])


def with_changed(name, old, new):
    """Run a target on each input of its corpus that has `old`, with that changed."""
    function, corpus = TARGETS[name]
    inputs = [data for data in corpus() if old in data]
    assert inputs
    for data in inputs:
        function(data.replace(old, new(data) if callable(new) else new))


COUNTS = {
    "anthropic_stream": b'"output_tokens": 5',
    "responses_stream": b'"output_tokens": 5',
    "chat_stream": b'"prompt_tokens": 3',
}


@pytest.mark.parametrize("count", [b"-7", b"1e999"])
@pytest.mark.parametrize("name", COUNTS)
def test_a_count_of_tokens_that_cannot_be_is_neither_stored_nor_blamed_on_the_connection(
    name, count
):
    with_changed(name, COUNTS[name], COUNTS[name][:-1] + count)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_transcript_that_is_cut_off_inside_a_character_is_refused(encoding):
    function, corpus = TARGETS["transcript"]
    function(corpus()[0].decode().encode(encoding)[:-1])


@pytest.mark.timeout(10)
def test_p5_a_forged_run_that_follows_itself_on_its_thread_gets_a_verdict():
    def following_itself(data):
        run_id = UUID(json.loads(data.partition(b"\n")[0]))
        return f'"turn_began","previous":"{run_id}"}}'.encode()

    with_changed("forged_run", b'"turn_began"}', following_itself)


def test_p5_a_forged_run_whose_definition_is_no_digest_gets_a_verdict():
    with_changed("forged_run", b'"definition":"', b'"definition":"x')
