"""The activities that run steps: the name that histories know each by, its input and its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from steadycrew.core.base import Json
from steadycrew.core.wire import results, steps

S = TypeVar("S", bound=steps.Step)


@dataclass(frozen=True)
class Activity(Generic[S]):
    name: str
    step: type[S]
    result: type[results.StepResult]

    def parse_result(self, returned: Json) -> results.StepResult | results.Postponed:
        postponed = results.Postponed.model_validate(returned)
        # Defaults aren't sent, and `receipt` is the only field that a finished step's result has too.
        if postponed.model_fields_set - {"receipt"}:
            return postponed
        return self.result.model_validate(returned)


CALL_MODEL = Activity("call_model", steps.ModelStep, results.ModelResult)
CALL_TOOL = Activity("call_tool", steps.CallStep, results.ToolResult)
LOAD_KNOWLEDGE = Activity("load_knowledge", steps.CallStep, results.KnowledgeResult)
STEP_GRAPH = Activity("step_graph", steps.GraphStep, results.GraphResult)
SUMMARIZE_SESSION = Activity("summarize_session", steps.Step, results.SummaryResult)
ENTER_AGENT = Activity("enter_agent", steps.Step, results.EnterResult)
LEAVE_AGENT = Activity("leave_agent", steps.LeaveStep, results.LeaveResult)
RECORD_DECISION = Activity("record_decision", steps.DecisionStep, results.DecisionResult)
ROUTE_VALUE = Activity("route_value", steps.PipelineStep, results.RouteResult)
COMPOSE_PROMPT = Activity("compose_prompt", steps.PipelineStep, results.PromptResult)
SPLIT_VALUE = Activity("split_value", steps.PipelineStep, results.SplitResult)
COLLECT_VALUES = Activity("collect_values", steps.PipelineStep, results.CollectResult)
KEEP_ERROR = Activity("keep_error", steps.PipelineStep, results.KeptErrorResult)
PUBLISH_EVENTS = Activity("publish_events", steps.Step, results.StepResult)

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, Activity)}
