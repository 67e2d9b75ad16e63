"""What holds for the interpreter on any flow, whatever order its calls end in. No server is needed."""

import os

from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st

from tests.support.simulation import AGENTS, TEAMS, Simulation, outline_of

CONDITION = {"type": "jinja2", "template": "decided by the simulation"}
# With these, the result doesn't depend on which branch is quickest. With the racing ones, it may.
STEADY = [{}, {"condition": CONDITION}, {"map": True}, {"join": True}, {"delay": 5}, {"async": True}]
STEADY += [{"mode": "forward"}, {"map": True, "join": True}]
RACING = [*STEADY, {"exit_condition": CONDITION}, {"mode": "context"}]
SEEDS = st.integers(0, 2**16)

seeded = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def outlines(draw, edge_settings, step_settings=({},)):
    ids = [f"s{number}" for number in range(draw(st.integers(1, 5)))]
    agents, names = st.sampled_from([*AGENTS, *TEAMS]), st.lists(st.sampled_from(ids), min_size=1, max_size=2)
    steps = [{"id": one, "agent": draw(agents), **draw(st.sampled_from(step_settings))} for one in ids]
    edges, joins = [], []
    if draw(st.booleans()):
        joins.append({"id": "s2j", "inputs": draw(names)})
        names = st.lists(st.sampled_from([*ids, "s2j"]), min_size=1, max_size=2)
    for _ in range(draw(st.integers(0, 6))):
        edge = {"from": draw(names), "to": draw(names), **draw(st.sampled_from(edge_settings))}
        # Most ways back are conditional, or few flows would end.
        if min(edge["to"]) <= max(edge["from"]) and draw(st.integers(0, 9)) < 9:
            edge["condition"] = CONDITION
        edges.append(edge)
    mapped = {target for edge in edges if edge.get("map") for target in edge["to"]}
    for step in steps:
        if step["id"] in mapped:
            step["concurrency"] = draw(st.integers(1, 3))
        else:
            step.pop("on_error", None)
    outline = outline_of({"steps": steps, "edges": edges, "joins": joins})
    assume(outline)
    note({"steps": steps, "edges": edges, "joins": joins})
    return outline


ANY_STEP = (
    {},
    {"member_retry_attempts": 1, "member_retry_delay": 1},
    {"member_timeout": 3, "member_retry_attempts": 1},
    {"on_error": "collect"},
    {"shared_prompt": "Be brief."},
)


@seeded
@given(outlines(STEADY), SEEDS, SEEDS)
def test_the_result_does_not_depend_on_the_order_in_which_calls_end(outline, seed, other_seed):
    assert Simulation(outline, seed).run() == Simulation(outline, other_seed + 2**16).run()


@seeded
@given(outlines(STEADY, ANY_STEP[:2]), SEEDS)
def test_failures_and_retries_change_no_result_and_repeat_no_finished_call(outline, seed):
    expected = Simulation(outline, seed).run()
    # A retry brings fresh steps, so it may finish what the limit had ended.
    assume(expected != "StepLimitError")
    assert Simulation(outline, seed, failure_rate=0.15).run() == expected


@seeded
@given(outlines(RACING, ANY_STEP), SEEDS)
def test_serialising_the_state_after_every_step_changes_nothing(outline, seed):
    kept, reloaded = (Simulation(outline, seed, failure_rate=0.01, serialise=flag) for flag in (False, True))
    assert kept.run() == reloaded.run()
    assert kept.started == reloaded.started


@seeded
@given(outlines(RACING, ANY_STEP[3:]), SEEDS)
def test_every_flow_ends_with_unique_step_ids_and_leaves_nothing_behind(outline, seed):
    simulation = Simulation(outline, seed)
    result = simulation.run()
    ids = [step["id"] for activity, step in simulation.started if activity != "publish_events"]
    assert len(ids) == len(set(ids))
    assert len(simulation.events) == len(set(simulation.events))
    if result != "StepLimitError":
        assert list(simulation.state.frames) == [""]
        assert not simulation.state.calls


def test_the_state_of_nested_maps_fits_in_one_temporal_payload():
    steps = [{"id": name * 60, "agent": "plain", "concurrency": 200} for name in "ab"]
    edges = [{"from": "start", "to": "a" * 60, "map": True}, {"from": "a" * 60, "to": "b" * 60, "map": True}]
    simulation = Simulation(outline_of({"steps": steps, "edges": edges}), 0, width=30)
    assert isinstance(simulation.run(measure_every=100), tuple)
    assert simulation.largest_state < 1.5 * 2**20


def test_a_finished_item_adds_a_few_bytes_to_the_state_however_long_its_steps_name():
    graph = {
        "steps": [{"id": "a" * 60, "agent": "plain"}],
        "edges": [{"from": "start", "to": "a" * 60, "map": True}],
    }
    narrow, wide = (Simulation(outline_of(graph), 0, width=width) for width in (200, 2200))
    for simulation in (narrow, wide):
        simulation.run(measure_every=50)
    assert wide.largest_state - narrow.largest_state < 2000 * 10
