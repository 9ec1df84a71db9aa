"""What Chat Completions and Responses share: their SDK, and what OpenAI's models accept."""

import re
from typing import ClassVar

from refold.events.messages import File, Image, Text
from refold.events.requests import Settings
from refold.providers import media
from refold.providers.chat_format import Json
from refold.providers.sdk import Endpoint, SdkModel, given

_OWN_MODEL = re.compile(r"o\d|gpt-\d")
_REASONING_MODEL = re.compile(r"(o\d|gpt-[5-9])(?!.*-chat)")


class OpenAIModel(SdkModel):
    _package = "openai"
    _client_class = "AsyncOpenAI"
    _options: ClassVar[Json] = {"security": {"bearer_auth": True}}  # never the admin key

    def _is_first_party(self, endpoint: Endpoint) -> bool:
        """Whether OpenAI's own server answers, perhaps through Azure or a gateway."""
        return endpoint.within("openai.com", "azure.com") or bool(_OWN_MODEL.match(self._model))

    def _samples(self, settings: Settings) -> bool:
        """A model that reasons refuses the settings that steer sampling."""
        return settings.reasoning_effort == "none" or not _REASONING_MODEL.match(self._model)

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
