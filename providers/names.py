"""Models by name, such as `openai:MODEL`."""

from collections.abc import Callable

from refold.agents.model import Model
from refold.events.errors import InvalidInput
from refold.providers import AnthropicMessages, OpenAIChat, OpenAIResponses

_MODELS: dict[str, Callable[[str], Model]] = {
    model.api: model for model in (OpenAIChat, OpenAIResponses, AnthropicMessages)
}


def resolve_model(name: str) -> Model:
    """The model that `name` stands for. This imports no SDK and needs no key."""
    api, _, model = name.partition(":")
    make = _MODELS.get(api.strip().lower())
    if make is None or not model.strip():
        forms = ", ".join(f"'{known}:MODEL'" for known in _MODELS)
        raise InvalidInput(f"{name!r} does not name a model: write one of {forms}")
    return make(model.strip())
