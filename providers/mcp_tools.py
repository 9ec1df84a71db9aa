"""An MCP server's tools and results in refold's terms. No I/O."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from refold.events.definitions import Effect
from refold.events.masking import masking
from refold.events.messages import Content, File, Image, Text
from refold.events.values import to_json
from refold.projections.state import arguments_of
from refold.providers.media import PDF

if TYPE_CHECKING:
    from mcp import types

LONGEST_NAME = 64

_SECRET_NAME = re.compile(
    r"((key|(?<!max_)token|secret|pass(wd|word|phrase)?|credential|cookie|sig(nature)?)s?"
    r"|auth(orization)?|bearer|jwt|(?<!^)(?<!^old)pwd|(?<![a-z])(pat|pw))(?![a-z])",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


def _fnv1a(text: str) -> int:
    digest = 0x811C9DC5
    for byte in text.encode(errors="replace"):
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return digest


def _name(server: str, tool: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server}__{tool}")
    return name if len(name) <= LONGEST_NAME else f"{name[:59]}_{_fnv1a(name) & 0xFFFF:04x}"


def names_of(server: str, tools: Iterable[str]) -> dict[str, str]:
    """What the model calls each of a server's tools.

    If tools would share a name, none gets it: a call that was approved under that name before the
    server gained the second tool must not reach the wrong one.
    """
    names = {tool: _name(server, tool) for tool in tools}
    uses = Counter(names.values())
    return {
        tool: name if uses[name] == 1 else f"{name[:55]}_{_fnv1a(tool):08x}"
        for tool, name in names.items()
    }


def hinted_effect(tool: "types.Tool") -> Effect:
    hints = tool.annotations
    if hints is not None and hints.read_only_hint:
        return "read"
    return "idempotent" if hints is not None and hints.idempotent_hint else "once"


def content_of(result: "types.CallToolResult", hide: Callable[[str], str]) -> Content:
    parts = [_part(block) for block in result.content]
    data = result.structured_content
    if data is not None and not _told(data, [p.text for p in parts if isinstance(p, Text)]):
        parts.append(Text(to_json(data).decode()))
    parts = [Text(hide(part.text)) if isinstance(part, Text) else part for part in parts]
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


def _told(data: object, texts: list[str]) -> bool:
    """Whether the text says what the structured result does, as it should but need not."""
    if isinstance(data, dict) and data.keys() == {"result"}:  # how the SDK wraps other values
        data = data["result"]
        if isinstance(data, list) and len(data) == len(texts) > 0:
            return all(_told(item, [text]) for item, text in zip(data, texts, strict=True))
    return any(text == data or (text.strip() and arguments_of(text) == data) for text in texts)


def _part(block: "types.ContentBlock") -> Text | Image | File:
    if block.type == "text":
        return Text(block.text)
    if block.type == "resource_link":
        return Text(f"[{block.name}: {block.uri}]")
    if block.type != "resource":
        return _media(block.mime_type, block.data)
    held = block.resource
    if hasattr(held, "text"):
        return Text(held.text)
    return _media(held.mime_type or "application/octet-stream", held.blob)


def _media(media_type: str, base64: str) -> Text | Image | File:
    url = f"data:{media_type};base64,{base64}"
    if media_type.startswith("image/"):
        return Image(url)
    return File(url) if media_type == PDF else Text(f"[Content of type {media_type} is left out.]")


class Secrets:
    """Hides what a server was given, by name and value, from the text that it sends back."""

    def __init__(self, given: Iterable[tuple[str, str]]) -> None:
        certain, possible = set[str](), set[str]()
        for name, value in given:
            certain.update(_URL_PASSWORD.findall(value))
            if _SECRET_NAME.search(name):
                certain.update((value, *value.split()[1:]))  # also without a scheme such as Bearer
                certain.update(item.strip("[]\"' ") for item in re.split("[,;\n]", value))
            elif len(value) >= 8:
                possible.add(value)
        self.hide = _hiding(certain)
        """For results, which a setting such as a folder's name must not spoil."""
        self.hide_all = _hiding(certain | possible)
        """For errors."""


def _hiding(secrets: set[str]) -> Callable[[str], str]:
    """A short value would turn up in results by chance."""
    return masking(secret for secret in secrets if len(secret) > 5)
