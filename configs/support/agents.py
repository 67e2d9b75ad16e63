"""A custom agent: plain Python, with no model."""

from langchain_core.runnables import RunnableConfig

from steadycrew import AgentResponse, BaseAgent, OrchestratorState


class Greeter(BaseAgent):
    async def process(self, state: OrchestratorState, config: RunnableConfig | None = None) -> AgentResponse:
        greetings = state["context_slots"].get("greetings", 0) + 1
        opening = "Hello!" if greetings == 1 else "Hello again!"
        return AgentResponse(
            agent_name=self.name,
            content=f"{opening} I can look an order up, refund it, or report on sales.",
            slots_update={"greetings": greetings},
        )
