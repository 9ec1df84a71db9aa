import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold import InvalidInput
from refold.projections.sequences import SequenceDiff


def by_the_table(left, right):
    row = list(range(len(right) + 1))
    for i, a in enumerate(left, 1):
        above, row = row, [i]
        for j, b in enumerate(right, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    return row[-1]


names = st.lists(st.sampled_from(["read", "write", "list"]), max_size=70)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(names, names)
def test_the_distance_is_levenshteins_and_the_parting_is_the_first_difference(expected, actual):
    diff = SequenceDiff.of(expected, actual)
    assert diff.edit_distance == by_the_table(expected, actual)
    assert diff.is_exact_match() == (expected == actual) == (diff.diverges_at is None)
    if (index := diff.diverges_at) is not None:
        assert expected[:index] == actual[:index]
        assert expected[index : index + 1] != actual[index : index + 1]


def test_similarity_is_measured_against_the_longer_sequence():
    assert SequenceDiff.of(["a", "b", "c", "d"], ["a", "c", "d"]).similarity == 0.75
    assert SequenceDiff.of([], ["a"]).similarity == 0.0
    assert SequenceDiff.of([], []).similarity == 1.0


def test_a_diff_says_in_words_where_the_sequences_part():
    diff = SequenceDiff.of(["lookup", "refund"], ["lookup"])
    assert str(diff) == "at call 2: expected 'refund', found no more calls (edit distance 1)"


def test_long_sequences_that_differ_from_the_start_are_compared():
    expected = [f"tool{n % 50}" for n in range(5000)]
    diff = SequenceDiff.of(expected, ["other", *expected[:2500], *expected[2503:]])
    assert (diff.edit_distance, diff.diverges_at) == (4, 0)


def test_one_name_is_not_taken_for_a_sequence_of_letters():
    with pytest.raises(InvalidInput, match="list of names"):
        SequenceDiff.of("lookup", ["lookup"])
