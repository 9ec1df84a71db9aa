"""From templates to HTML. Whatever a template prints is escaped, with its controls spelled out."""

from base64 import b64encode
from datetime import datetime
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import msgspec

from refold.events.display import safe
from refold.events.errors import MissingExtra
from refold.events.messages import Usage
from refold.events.values import plain
from refold.projections.state import moment

if TYPE_CHECKING:
    from jinja2 import Environment

TEMPLATES = Path(__file__).with_name("templates")
_encode = msgspec.json.Encoder(enc_hook=plain).encode
_TONES = {
    **dict.fromkeys(("completed", "succeeded", "committed", "resolved", "delivered"), "good"),
    **dict.fromkeys(("failed", "aborted", "refused", "rejected", "fell_back", "cut_off"), "bad"),
    **dict.fromkeys(("waiting", "unknown", "outcome_unknown", "awaiting_confirmation"), "open"),
    **dict.fromkeys(("approval", "question", "unknown_outcome", "blocked", "active"), "open"),
    **dict.fromkeys(("running", "in_progress", "dispatching"), "live"),
}


def compact(value: object) -> str:
    return _encode(value).decode()


def pretty(value: object) -> str:
    return msgspec.json.format(compact(value))


def tone(status: str) -> str:
    """The class that gives a status its colour."""
    return _TONES.get(status, "plain")


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds < 1000:
        return f"{milliseconds:.{1 if milliseconds < 10 else 0}f} ms"
    seconds = milliseconds / 1000
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def tokens(usage: Usage) -> str:
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if usage.total_tokens else ""


def joined(*facts: str | None) -> str:
    return " · ".join(filter(None, facts))


def url(page: str, /, **query: object) -> str:
    """Every address is relative, so no page holds the token."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given, doseq=True)}" if given else f"./{page}"


def _when(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


@cache
def _asset(name: str) -> str:
    return (TEMPLATES / name).read_text("utf-8")


@cache
def policy(*, served: bool) -> str:
    """The page's own style and script, by their hashes; and for a served page, its own origin."""
    style, script = (
        b64encode(sha256(_asset(name).encode()).digest()).decode()
        for name in ("viewer.css", "viewer.js")
    )
    origin = "'self'" if served else "'none'"
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}';"
        f" img-src data:; connect-src {origin}; form-action {origin}; base-uri 'none'"
    )


@cache
def _environment() -> "Environment":
    try:
        import jinja2
        from markupsafe import Markup
    except ImportError:
        raise MissingExtra("viewer") from None

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=lambda value: safe(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "compact": compact,
        "pretty": pretty,
        "tone": tone,
        "duration": duration,
        "tokens": tokens,
        "when": _when,
        "clock": lambda time: moment(time).isoformat(" ", "milliseconds")[:23],
        "count": "{:,}".format,
        "short": lambda run_id: str(run_id)[:13],
        "words": lambda name: name.replace("_", " "),
        "tag": lambda value: value.__struct_config__.tag,
    }
    environment.globals |= {
        "url": url,
        "policy": policy,
        "style": Markup(_asset("viewer.css")),
        "script": Markup(_asset("viewer.js")),
    }
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def prepare() -> None:
    """Compile the templates, so that no first page waits for that."""
    for path in TEMPLATES.glob("*.html"):
        _environment().get_template(path.name)
