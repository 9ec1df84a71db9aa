"""The mechanical stage. A finding's hint is fixed text, so nothing of a check reaches a model."""

import json
import shlex
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from refold import InvalidInput, MissingExtra
from refold.ouroboros.commands import run_command, whole
from refold.ouroboros.evidence import MAX_EVIDENCE, only_echoes
from refold.ouroboros.lineage import Executed, Generation
from refold.ouroboros.results import ExecutionResult, Finding, excerpt
from refold.ouroboros.seed import Criterion, Seed

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

FAILED = "It failed its check."


class Attempt(Struct, frozen=True):
    """What a Python check is given."""

    seed: Seed
    execution: ExecutionResult
    folder: Path


Check = Callable[[Attempt], bool | str | Awaitable[bool | str]]
"""Only `True` passes. A string fails, and is a hint that the working agent is given."""


def schema_validator(schema: dict[str, Any]) -> "Validator":
    try:
        import jsonschema
        from referencing import Registry
    except ImportError:
        raise MissingExtra("schema") from None
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InvalidInput(f"output_schema is no JSON schema: {error.message}") from None
    return kind(schema, registry=Registry())  # an empty registry fetches no `$ref`


def stamps(seed: Seed, folder: str) -> dict[str, str]:
    """For each expected file that is there, something that any write to it changes."""
    found, root = {}, Path(folder).resolve()
    for name in (name for each in seed.acceptance_criteria for name in each.expected_artifacts):
        try:
            path = (root / name).resolve()
            stat = path.stat()
        except (OSError, RuntimeError):  # the latter is a loop of links
            continue
        if path.is_relative_to(root) and S_ISREG(stat.st_mode):
            found[name] = f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}"
    return found


def inspect_work(generation: Generation, result: ExecutionResult, folder: str) -> Executed:
    """The checks that run no code. They come first, since a command may write files itself."""
    seed, there = generation.seed, stamps(generation.seed, folder)
    written = [name for name, stamp in there.items() if generation.files_before.get(name) != stamp]
    files = {name: _read(Path(folder, name), MAX_EVIDENCE // len(written)) for name in written}
    findings = []
    if not result.success:
        findings.append(Finding("", False, "The attempt did not finish.", result.reason))
    acted = any(not call.is_error for call in result.tool_calls)
    checked = all(each.is_checked for each in seed.acceptance_criteria)
    if not (acted or checked) and only_echoes(result.output, seed):
        findings.append(Finding("", False, "The answer only repeats the task, or says nothing."))
    if seed.output_schema is not None:
        problem = _misfit(result.output, seed.output_schema)
        hint = "The answer is not JSON of the form that is needed." if problem else ""
        findings.append(Finding("", not problem, hint, problem))
    for criterion in seed.acceptance_criteria:
        key = criterion.semantic_ac_key
        for name in criterion.expected_artifacts:
            if name in files:
                findings.append(Finding(key, True, detail=f"{name} was written"))
            else:
                fault = "was not written in this attempt" if name in there else "is missing"
                hint = f"A file that it needs {fault}."
                findings.append(Finding(key, False, hint, f"{name} {fault}"))
        if (text := criterion.output_assertion) and not criterion.verify_command:
            held = whole(text).search(result.output.encode()) is not None
            detail = f"the answer {'holds' if held else 'lacks'} {text!r}"
            findings.append(Finding(key, held, "" if held else FAILED, detail))
    return Executed(result, files, tuple(findings))


def _read(path: Path, limit: int) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(limit) + ("\n[the rest is cut]" if file.read(1) else "")
    except OSError:
        return ""


def _misfit(answer: str, schema: dict[str, Any]) -> str:
    validator, text = schema_validator(schema), answer.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    try:
        validator.validate(json.loads(text, parse_constant=int))  # NaN is no JSON, and no int
    except Exception as error:  # what cannot be validated has not passed
        return excerpt(f"the answer does not fit output_schema: {getattr(error, 'message', error)}")
    return ""


def check_command(
    criterion: Criterion, command: Sequence[str], folder: str, cancelled: Callable[[], bool]
) -> Finding:
    key, line, seconds = criterion.semantic_ac_key, shlex.join(command), criterion.timeout_seconds
    try:
        outcome = run_command(command, folder, seconds, criterion.output_assertion, cancelled)
    except OSError as error:
        return Finding(key, False, FAILED, f"{line} could not start: {error.strerror}")
    hint, what = FAILED, f"exited with {outcome.status}"
    if outcome.status is None:
        hint, what = "Its check ran out of time.", f"was stopped after {seconds:g} s"
    elif outcome.status == 0 and not outcome.printed_expected:
        what = f"did not print {criterion.output_assertion!r}"
    elif outcome.status == 0:
        hint = ""
    return Finding(key, not hint, hint, f"{line} {what}\n{outcome.tail}".strip())


def finding_of(criterion: Criterion, returned: object) -> Finding:
    key, detail = criterion.semantic_ac_key, f"{criterion.check} returned {returned!r}"
    if returned is True:
        return Finding(key, True, detail=detail)
    hint = returned if isinstance(returned, str) and returned else FAILED
    return Finding(key, False, excerpt(hint), excerpt(detail))
