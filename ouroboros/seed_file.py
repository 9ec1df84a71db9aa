"""Seeds that people write, in TOML or JSON."""

import json
import os
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from refold import InvalidInput
from refold.ouroboros.checks import schema_validator
from refold.ouroboros.seed import Seed, split_command

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 50
_THE_LOOPS = {"generation", "parent_seed_id", "id", "created_at"}


def load_seed(path: str | os.PathLike[str]) -> Seed:
    """Read a `.toml` or a `.json` file, or raise `InvalidInput` with its name and the cause."""
    path = Path(path)
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        seed = msgspec.convert(_spelled_out(_parse(data, path.suffix.lower())), Seed)
        if seed.output_schema is not None:
            schema_validator(seed.output_schema)
    except RecursionError:
        raise InvalidInput(f"{path}: it is nested more than {MAX_DEPTH} levels deep") from None
    except UnicodeError:
        raise InvalidInput(f"{path}: the text is not UTF-8") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidInput(f"{path}: {error}") from None
    return seed


def _parse(data: bytes, suffix: str) -> Any:
    if suffix not in (".toml", ".json"):
        raise InvalidInput("the name of a seed file ends in .toml or .json")
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
    if suffix == ".toml":
        document = tomllib.loads(data.decode("utf-8-sig"))
    else:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    _check_depth(document, MAX_DEPTH)
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parser would keep the last, and so lose criteria without a word."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InvalidInput(f"the key {name!r} stands twice in one object")
    return dict(pairs)


def _check_depth(value: Any, left: int) -> None:
    if isinstance(value, dict | list):
        if not left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, left - 1)


def _spelled_out(document: Any) -> Any:
    if not isinstance(document, dict):
        raise InvalidInput("a seed is one object, with a goal and acceptance_criteria")
    if given := _THE_LOOPS & document.keys():
        raise InvalidInput(f"leave out {min(given)!r}: the loop sets it")
    if isinstance(criteria := document.get("acceptance_criteria"), list):
        document["acceptance_criteria"] = [*map(_criterion, criteria)]
    return document


def _criterion(entry: Any) -> Any:
    if isinstance(entry, str):
        return {"description": entry}
    if isinstance(entry, dict):
        if isinstance(command := entry.get("verify_command"), str):
            entry["verify_command"] = split_command(command)
        if isinstance(path := entry.get("expected_artifacts"), str):
            entry["expected_artifacts"] = [path]
    return entry
