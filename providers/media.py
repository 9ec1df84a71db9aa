"""Images and files, for APIs that take only some kinds of them."""

import base64
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from refold.events.messages import File, Image, Text

PDF = "application/pdf"


class Inline(NamedTuple):
    media_type: str
    base64: str


def inline(part: Image | File) -> Inline | None:
    """What a `data:` URL holds, or `None` for a link."""
    if not part.url.startswith("data:"):
        return None
    header, _, data = part.url.removeprefix("data:").partition(",")
    if not header.endswith(";base64"):
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return Inline(header.partition(";")[0].lower() or "text/plain", data)


def as_text(part: Image | File) -> Text:
    """A text file's content. For anything else, a note that the model cannot be shown it.

    An error instead would end every later run of the thread too.
    """
    held = inline(part)
    name = part.name if isinstance(part, File) and part.name else "An attachment"
    if held and (held.media_type.startswith("text/") or held.media_type.endswith(("json", "xml"))):
        try:
            return Text(f"{name}:\n{base64.b64decode(held.base64).decode(errors='replace')}")
        except ValueError:
            return Text(f"[{name} is damaged.]")
    return Text(f"[{name} ({held.media_type if held else part.url}) cannot be shown to you.]")
