"""What is done about a loaded crew's models before it is served."""

from __future__ import annotations

import contextlib

from steadycrew.core.errors import MissingKeyError, ModelError
from steadycrew.crew.code.models import key_variable, missing_key
from steadycrew.crew.crew import Crew
from steadycrew.providers.catalog import import_provider
from steadycrew.providers.prices import cost_of


def check_keys(crew: Crew) -> None:
    """Raise `MissingKeyError` if an agent could reach neither its model nor any fallback."""
    for node in crew.plan.nodes.values():
        # A custom or graph agent may never use the crew's model, so its key isn't demanded.
        if node.kind != "loop" or node.model is None:
            continue
        variables = [key_variable(model, crew.environment) for model in node.model.with_fallbacks()]
        if all(variable and not crew.environment.key(variable) for variable in variables):
            raise missing_key(node.model, str(variables[0]))


def warm_up(crew: Crew) -> None:
    """Do the slow parts of a first model call before the worker serves.

    Done during a turn, the imports would block the event loop, and the worker would miss heartbeats.
    """
    for node in crew.plan.nodes.values():
        for model in node.model.with_fallbacks() if node.model else ():
            import_provider(model)
            cost_of(model, 1, 1)  # Loads the price list.
            # A model that can't be set up is reported by the turn that needs it.
            with contextlib.suppress(MissingKeyError, ModelError):
                crew.model(crew.plan, model, node.name)
