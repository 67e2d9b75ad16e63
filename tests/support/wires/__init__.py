"""The formats that the mock provider speaks, each written from its provider's documentation and SDK."""

from tests.support.wires.anthropic import Anthropic
from tests.support.wires.bedrock import Bedrock
from tests.support.wires.gemini import Gemini
from tests.support.wires.ollama import Ollama
from tests.support.wires.openai_chat import Azure, DeepSeek, GeminiAsOpenAI, OpenAI, OpenRouter
from tests.support.wires.openai_responses import Responses

WIRES = {
    wire.name: wire
    for wire in (
        OpenAI,
        Responses,
        Azure,
        Anthropic,
        Gemini,
        GeminiAsOpenAI,
        Bedrock,
        Ollama,
        DeepSeek,
        OpenRouter,
    )
}
