"""The plan of a fork that was given another model."""

from __future__ import annotations

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.plan import Plan


def with_model(plan: Plan, name: str) -> Plan:
    models = [plan.model, *(node.model for node in plan.nodes.values())]
    written = [one for model in models if model for one in model.with_fallbacks()]

    def replacing(old: ModelSettings | None) -> ModelSettings | None:
        if old is None:
            return None
        if named := next((one for one in [old, *written] if one.name == name), None):
            return named.model_copy(update={"fallbacks": []})
        # A private server stays, so that a customer's messages don't go to another by surprise.
        is_same_provider = ":" not in name or name.partition(":")[0] == old.name.partition(":")[0]
        if not is_same_provider:
            return ModelSettings(name=name)
        price = old.price if old.base_url else None
        return ModelSettings(name=name, base_url=old.base_url, api_key_env=old.api_key_env, price=price)

    nodes = {
        key: node.model_copy(update={"model": replacing(node.model)}) for key, node in plan.nodes.items()
    }
    return plan.edited(model=replacing(plan.model), nodes=nodes)
