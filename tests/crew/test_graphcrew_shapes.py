"""A crew in graphcrew's format, which names no code and no model, with an agent in its style."""

from tests.support.docs import example
from tests.support.lab import run_python
from tests.support.provider import call, fail

CONFIG = """
agents:
  - {name: supervisor, type: supervisor, description: Picks who answers}
  - {name: greeter, type: custom, description: Welcomes visitors}
topology:
  default_return: supervisor
  edges: [{from_agent: supervisor, to_agent: greeter}, {from_agent: greeter, to_agent: supervisor}]
context: {eviction_strategy: lru, shared_slots: {max_tokens: 4096}}
session: {enabled: false}
"""
AGENTS = """
from steadycrew import AgentResponse, BaseAgent

class GreeterAgent(BaseAgent):
    async def process(self, state, config=None):
        visits = 1 + state["context_slots"].get("visits", 0)
        words = f"Visit {visits}, opened with: {state['messages'][0].content}"
        return AgentResponse(self.name, words, next_agent="supervisor", slots_update={"visits": visits})
"""


async def test_the_manuals_program_runs_it_as_a_turn_that_outlasts_a_provider_failure(lab, provider):
    lab.folder.mkdir()
    program = example("moving/graphcrew.md", "quick-start")
    for name, text in {"config.yaml": CONFIG, "agents.py": AGENTS, "main.py": program}.items():
        (lab.folder / name).write_text(text)
    greet = call("transfer_to_greeter", task="Greet")
    provider.queue(greet, fail(500), greet, call("finish"))
    env = lab.env | {
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_BASE": provider.url,
        "OPENAI_API_KEY": "test",
    }
    finished = await run_python("main.py", env=env, cwd=lab.folder)
    assert "Visit 2, opened with: Hello!" in finished.out.splitlines(), finished
    (turn,) = (await lab.client.turns(lab.name)).items
    assert [name for name, _ in await lab.activities(turn)] == ["call_model", "step_graph"] * 2 + [
        "call_model"
    ]
