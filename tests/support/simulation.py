"""Runs the interpreter with no server. Each stand-in activity is a pure function of its values."""

import json
import random
import zlib

from steadycrew.activities.pipelines.collecting import collected_refs
from steadycrew.core.wire.activities import BY_NAME
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import NodeOutline, Outline
from steadycrew.core.wire.results import PlannedCall, Routed
from steadycrew.core.wire.step_ids import INPUT, StepId
from steadycrew.core.wire.steps import PipelineStep
from steadycrew.crew.compile.pipelines import PipelineCompiler
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.schema import CrewFile
from steadycrew.workflows.interpreter.interpreter import Interpreter
from steadycrew.workflows.interpreter.state import State

AGENTS = {
    "plain": NodeOutline(kind="graph"),
    "model": NodeOutline(kind="loop"),
    "hooked": NodeOutline(kind="loop", has_entry_and_exit_steps=True),
}
TEAMS = {"pair": {"mode": "parallel", "members": ["plain", "model"]}}
OUTAGE = ErrorInfo(type="ModelUnavailableError", message="The provider is down.")
# A condition lets no value through that has been this far, so that some cycles end.
_FURTHEST = 5


def outline_of(graph, max_steps=60):
    """The outline of a crew with this `graph` section, or None if the compiler refuses it."""
    file = CrewFile.model_validate({"agents": dict.fromkeys(AGENTS, {}), "teams": TEAMS, "graph": graph})
    problems = Problems("crew.yaml")
    compiler = PipelineCompiler(file, None, problems)
    pipelines = compiler.team("pair", file.teams["pair"]) | compiler.main("main", with_teams=False)
    nodes = AGENTS | {name: NodeOutline(kind="flow") for name in ("pair", "main")}
    outline = Outline(
        entry="main", nodes=nodes, pipelines=pipelines, max_steps=max_steps, max_history_events=1
    )
    return None if problems.found else outline


def _mix(*parts):
    return zlib.crc32(json.dumps(parts).encode())


class Simulation:
    """A value is (distance travelled, a hash of its history). `journal` has each recorded step's."""

    def __init__(self, outline, seed, *, failure_rate=0.0, serialise=False, width=None):
        self.outline, self.random, self.width = outline, random.Random(seed), width
        self.failure_rate, self.serialise = failure_rate, serialise
        self.journal, self.results, self.started, self.events = {INPUT: (0, 0)}, {}, [], []
        self.largest_state = 0

    def run(self, measure_every=0):
        """The turn's result, or the type of its error. A turn that an outage failed is retried."""
        run, inputs = Interpreter.begin(self.outline, "turn", 1.0), {}
        while True:
            for call, argument in run.take_ready():
                inputs[call.id] = argument
                self.started.append((call.activity, argument))
                self.events += [(note["event"]["step"], note["key"]) for note in argument.get("notes", [])]
                if measure_every and len(self.started) % measure_every == 0:
                    self.largest_state = max(self.largest_state, len(run.state.dumps()))
            if run.finished:
                closing = run.commit_request()
                if closing.error != OUTAGE:
                    self.state = run.state
                    return closing.error.type if closing.error else self.journal[closing.output]
                run = Interpreter.resume(self.outline, json.loads(json.dumps(closing.snapshot)), run.now)
            elif run.running and (run.next_wake() is None or self.random.random() < 0.9):
                step = self.random.choice(sorted(run.running))
                self._answer(run, run.running[step], inputs[step])
            else:
                assert run.next_wake(), "nothing runs, and nothing is due"
                run.now = run.next_wake()
            if self.serialise:
                run = self._reloaded(run)

    def _reloaded(self, run):
        copy = Interpreter(self.outline, State.model_validate_json(run.state.dumps()), run.now)
        # A running call is known by identity, unless it was dropped or reissued.
        copy.running = {
            step: copy.state.calls[step] if run.state.calls.get(step) is call else call
            for step, call in run.running.items()
        }
        return copy

    def _answer(self, run, call, argument):
        if call.frame is None:
            run.resolve(call.id, BY_NAME[call.activity].result())
        elif self.random.random() < self.failure_rate:
            run.reject(call.id, OUTAGE)
        else:
            wanted = run.state.calls.get(call.id) is call and run.state.ending is None
            result = self._work(call.activity, argument)
            if wanted:
                assert call.id not in self.results, f"{call.id} was made again after its result was taken"
                self.results[call.id] = result
            run.resolve(call.id, result)

    def _work(self, activity, step):
        result = BY_NAME[activity].result
        assignment, refs = step.get("scene", {}), step.get("refs")
        if activity == "collect_values":
            values = [self.journal[ref] for ref in collected_refs(PipelineStep.model_validate(step))]
            self.journal[step["id"]] = (max((far for far, _ in values), default=0) + 1, _mix(values))
            return result()
        far, history = value = self.journal[refs[0] if refs else assignment.get("source", INPUT)]
        if activity == "route_value":
            return result(routes=[*self._routes(step, value)])
        if activity == "split_value":
            width = self.width or history % 4
            self.journal |= {f"{step['prefix']}{i}/item": (far + 1, _mix(value, i)) for i in range(width)}
            return result(width=width)
        if activity == "leave_agent":
            self.journal[step["id"]] = self.journal[step["reply"]]
            return result()
        history = _mix(
            value, assignment.get("node"), [self.journal[ref] for ref in step.get("links", {}).values()]
        )
        self.journal[step["id"]] = (far + 1, history)
        if activity == "call_model" and step["number"] == 1:
            kinds = ["tool", "transfer", "declined", "knowledge"]
            calls = [PlannedCall(kind=kind, name="plain") for n, kind in enumerate(kinds) if history >> n & 1]
            self.journal |= {StepId(step["id"]).call(n).task: value for n in range(len(calls))}
            return result(calls=calls, end=None if calls else "reply")
        return result(end="reply", ref=step["id"] if activity == "step_graph" else None)

    def _routes(self, step, value):
        for index, edge in self.outline.pipelines[step["flow"]].edges_from(step["stage"]):
            holds = value[0] < _FURTHEST and _mix(value, index) % 3
            if edge.exit_condition and not holds:
                yield Routed(edge=index, action="exit")
                return
            yield Routed(edge=index, action="deliver" if holds or not edge.condition else "skip")
