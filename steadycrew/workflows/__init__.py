"""Deterministic code: the turn workflow, its interpreter, and a way to run a turn from your own workflow."""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from steadycrew.workflows.child import run_turn
    from steadycrew.workflows.turn import TurnWorkflow

__all__ = ["TurnWorkflow", "run_turn"]
