"""Taking known secrets out of text, in the forms in which a server may send them back."""

import json
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, quote_plus, unquote


def masking(secrets: Iterable[str], patterns: Iterable[str] = ()) -> Callable[[str], str]:
    """A function that puts `***` for each secret, and for whatever matches a pattern."""
    forms = {form for secret in secrets for form in _forms(secret.strip()) if form}
    known = [
        # A placeholder key such as "x" must not eat the letters of other words.
        re.escape(form) if len(form) > 5 else rf"(?<![\w-]){re.escape(form)}(?![\w-])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    if not (alternatives := [*known, *patterns]):
        return str
    anything = re.compile("|".join(alternatives))
    return lambda text: anything.sub("***", text)


def tokens_in(path: str) -> list[str]:
    """The parts of a URL's path that are no plain words. Some gateways put a key there."""
    return [part for part in path.split("/") if not re.fullmatch(".{0,7}|[a-z-]{8,15}", part)]


def _forms(secret: str) -> set[str]:
    raw = secret.encode(errors="replace")
    forms = {secret, unquote(secret), quote(raw, safe=""), quote_plus(raw), repr(secret)[1:-1]}
    for _ in range(2):  # JSON is often quoted inside JSON
        forms |= {
            json.dumps(form, ensure_ascii=escaped)[1:-1].replace("/", slash)
            for form in forms
            for escaped in (True, False)
            for slash in ("/", r"\/")
        }
    return forms
