"""The sandbox in which a worker runs its workflows."""

from __future__ import annotations

from temporalio.converter import DataConverter
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from steadycrew.turns.codec import own_codec


class _WithoutContexts(SandboxedWorkflowRunner):
    """With any codec, the SDK enters the sandbox for each payload, only to tell the codec whose it is.

    That costs more than encrypting does, and our codec has no use for the answer.
    """

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        instance.get_serialization_context = lambda command_info: None  # type: ignore[method-assign]
        return instance


def sandbox_for(converter: DataConverter) -> SandboxedWorkflowRunner:
    # Every module is passed through the sandbox, because the garbage collector can run any library's
    # finalizer in a workflow's thread. A finalizer that imports, as redis-py's does, would otherwise load its
    # library anew there, and time the workflow's task out.
    restrictions = SandboxRestrictions.default.with_passthrough_all_modules()
    needs_contexts = own_codec(converter) or converter.external_storage
    return (SandboxedWorkflowRunner if needs_contexts else _WithoutContexts)(restrictions=restrictions)
