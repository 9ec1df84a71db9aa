"""Opt in with `REFOLD_TEST_BASE_URL`: a server that speaks all three APIs, such as llama.cpp.

`REFOLD_TEST_MODEL` names the model, if the server has several.
"""

import os

import pytest

from refold import Agent, Runtime, Settings, tool
from tests.providers.calling import APIS

ROOT = os.environ.get("REFOLD_TEST_BASE_URL", "").rstrip("/").removesuffix("/v1")


@pytest.mark.skipif(not ROOT, reason="REFOLD_TEST_BASE_URL is not set")
@pytest.mark.parametrize("api", APIS)
def test_a_real_model_calls_a_tool_and_answers_from_its_result(api, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{ROOT}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", ROOT)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    cities = []

    @tool(effect="read")
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Sunny, 21 C"

    model = f"{api}:{os.environ.get('REFOLD_TEST_MODEL', 'local')}"
    settings = Settings(temperature=0, max_tokens=100)
    agent = Agent("weather", model, "Be brief.", [get_weather], 3, settings=settings)
    with Runtime(tmp_path / "log", [agent]) as rt:
        result = rt.run(agent, "What is the weather in Paris?")
    assert result.status == "completed", result.reason
    assert cities == ["Paris"]
    assert "21" in result.output
    assert result.usage.output_tokens > 0
