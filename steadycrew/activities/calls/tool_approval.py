"""Asking people about one tool call: whether it needs approval, whose, and what their decision changes."""

from __future__ import annotations

from steadycrew.activities.calls.tool_record import CallInProgress
from steadycrew.activities.context import StepContext
from steadycrew.activities.waiting.approvals import Kind, Occasion, Question, ask, schema_of
from steadycrew.activities.waiting.gates import approval_reason, matching_rules
from steadycrew.core.base import Json
from steadycrew.core.wire.ballots import why_unmeetable
from steadycrew.core.wire.data import Need
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.arguments import checked_arguments, defaults_of
from steadycrew.turns.transcript import edit_note


class ToolApproval:
    """`newest` is the crew's newest version. Its gates and rules hold beside those of the turn's own."""

    def __init__(self, context: StepContext[Step], call: CallInProgress, newest: Plan) -> None:
        self._context = context
        self._call = call
        self._request = call.request
        self._name = call.request.tool.name
        self._newest = newest

    def why_unmeetable(self) -> str | None:
        newest = self._newest.policy.rule(self._context.agent, self._name)
        approvers = (newest.approvers or []) if newest.has_gate else self._approvers
        return why_unmeetable(self._rules(), self._context.ticket.user_id, approvers)

    @property
    def _approvers(self) -> list[str]:
        return self._context.plan.policy.rule(self._context.agent, self._name).approvers or []

    def _rules(self) -> list[Need]:
        context, request = self._context, self._request
        entries = [plan.policy.rule(context.agent, self._name) for plan in (context.plan, self._newest)]
        if not any(entry.rules for entry in entries):
            return []
        try:
            args = checked_arguments(request.tool, request.values_for(self._call.args))
        except (Exception, SystemExit):
            args = None
        return matching_rules(entries, context.ticket, context.agent, self._name, args)

    def reason(self, args: Json) -> str | None:
        """Why the call needs approval, or None. `args` are as the tool will get them."""
        context, source = self._context, self._request.source
        reason = approval_reason(context, context.plan, self._name, args, source)
        # A newer version's gate doesn't reopen a call that has been started.
        if reason or self._call.marks.attempts or self._newest.version == context.plan.version:
            return reason
        reason = approval_reason(context, self._newest, self._name, args, source)
        return reason and self.by_newest(reason)

    def by_newest(self, reason: str) -> str:
        return f"{reason} That is a rule of the crew's newest version, {self._newest.version}."

    async def ask(self, kind: Kind, reason: str, allowed: list[str], occasion: Occasion) -> Decision:
        """Get the decision, and make the call's arguments those that the person saw or gave."""
        call, schema = self._call, schema_of(self._request.tool)
        defaults = defaults_of(schema or {})
        question = Question(
            kind,
            reason,
            allowed,
            schema,
            tool=self._name,
            args=call.args,
            defaults={name: value for name, value in defaults.items() if name not in call.args},
            approvers=self._approvers,
            rules=self._rules(),
        )
        approval, decision = await ask(self._context, self._request.id, occasion, question)
        call.args = approval.args or {}
        if decision.decision == "approve":
            call.approver = ", ".join(vote.by for vote in approval.votes) or decision.by or call.approver
            if decision.args is not None:
                call.args = decision.args
                call.preface = edit_note(decision.args)
        # A deploy may have changed a default since the approver saw it. The call gets the one that they saw.
        known = (schema or {}).get("properties", {})
        shown = {name: value for name, value in approval.defaults.items() if name in known}
        as_shown = {name: value for name, value in shown.items() if (name, value) not in defaults.items()}
        call.args = as_shown | call.args
        return decision
