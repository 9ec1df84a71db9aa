"""For testing agents without a provider."""

from refold.providers.scripted import Call, FunctionModel, Reply, ScriptedModel

__all__ = ["Call", "FunctionModel", "Reply", "ScriptedModel"]
