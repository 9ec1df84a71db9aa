"""Models and tools that others provide. Importing this loads no SDK."""

from refold.providers.anthropic_messages import AnthropicMessages
from refold.providers.openai_chat import OpenAIChat
from refold.providers.openai_responses import OpenAIResponses

__all__ = ["AnthropicMessages", "OpenAIChat", "OpenAIResponses"]
