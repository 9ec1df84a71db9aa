"""What Chat Completions and Responses share: their SDK, and what OpenAI's models accept."""

import re
from typing import ClassVar

from refold.events.messages import File, Image, Text
from refold.events.requests import Settings
from refold.providers import media
from refold.providers.chat_format import Json
from refold.providers.sdk import Endpoint, SdkModel, effort_level, given

_OWN_MODEL = re.compile(r"o\d|gpt-(\d)(?:\.(\d+))?")
_REASONING_MODEL = re.compile(r"(o\d|gpt-[5-9])(?!.*-chat)")


class OpenAIModel(SdkModel):
    _package = "openai"
    _client_class = "AsyncOpenAI"
    _options: ClassVar[Json] = {"security": {"bearer_auth": True}}  # never the admin key

    def _is_first_party(self, endpoint: Endpoint) -> bool:
        """Whether OpenAI's own server answers, perhaps through Azure or a gateway."""
        return endpoint.within("openai.com", "azure.com") or bool(_OWN_MODEL.match(self._model))

    def _effort(self, settings: Settings) -> str | None:
        """The nearest level of reasoning that the model takes. Other makers' are not known."""
        level, own = effort_level(settings), _OWN_MODEL.match(self._model)
        if own is None:
            return level
        if not _REASONING_MODEL.match(self._model):
            return None
        version = (int(own[1] or 5), int(own[2] or 0))  # the o-series has the levels of GPT-5
        if level == "none" and not (5, 1) <= version < (6, 0):
            return "low"
        if level == "max" and version < (5, 6):
            return "xhigh" if version >= (5, 2) else "high"
        return level

    def _samples(self, settings: Settings) -> bool:
        """A model that reasons refuses the settings that steer sampling."""
        return self._effort(settings) == "none" or not _REASONING_MODEL.match(self._model)

    def _sampling(self, settings: Settings) -> Json:
        if not self._samples(settings):
            return {}
        return given(temperature=settings.temperature, top_p=settings.top_p)


def tool_settings(settings: Settings, named: Json) -> Json:
    """`named` is the API's way to demand the one tool that the settings may name."""
    words = {None: None, "auto": "auto", "none": "none", "any": "required"}
    choice = words.get(settings.tool_choice, named)
    return given(tool_choice=choice, parallel_tool_calls=settings.parallel_tool_calls)


def acceptable(part: Text | Image | File, *, links: bool) -> Text | Image | File:
    """A file goes as such only if it is a named PDF, or a link where those are followed."""
    if not isinstance(part, File):
        return part
    held = media.inline(part)
    if (held.media_type == media.PDF) if held else links:
        return File(part.url, part.name or "document.pdf")
    return media.as_text(part)
