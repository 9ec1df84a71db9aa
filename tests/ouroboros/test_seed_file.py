import pytest

from refold import InvalidInput
from refold.ouroboros import Criterion, Seed, load_seed

START = 'goal = "G"\n[[acceptance_criteria]]\ndescription = "A"\n'


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    text = START + "verify_command = \"grep --regexp='a | b ' out\"\n"
    (tmp_path / "s.TOML").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    wanted = Seed("G", [Criterion("A", verify_command=["grep", "--regexp=a | b ", "out"])])
    assert load_seed(tmp_path / "s.TOML") == wanted


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.toml", 'goal = "G"', "1 to 100 acceptance_criteria"),
        ("s.toml", START + 'verify_comand = "x"', "unknown field `verify_comand`"),
        ("s.toml", START + 'verify_command = "a && b"', "needs a shell"),
        ("s.toml", START + 'expected_artifacts = "../x"', "not inside the folder"),
        ("s.toml", START + "timeout_seconds = nan", "timeout_seconds must be"),
        ("s.toml", "goal = ", "Invalid value"),
        ("s.json", '{"goal": "G", "goal": "H"}', "stands twice"),
        pytest.param("s.json", "[" * 100_000, "nested more than", id="deep"),
        pytest.param("s.json", " " * 2**21, "over the limit", id="large"),
        ("s.yaml", "goal: G", "ends in .toml or .json"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=f"{name}: .*{cause}"):
        load_seed(tmp_path / name)
