"""Choosing each agent's model, from the crew file and from what `load_crew` was told to use instead."""

from __future__ import annotations

from dataclasses import dataclass

from langchain_core.language_models import BaseChatModel

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.plan import BOUND, SCRIPTED
from steadycrew.crew.code.models import name_of


@dataclass(frozen=True)
class ModelOverride:
    """The arguments of `load_crew` that replace the models in the crew file."""

    model: str | BaseChatModel | None
    base_url: str | None
    scripted: bool

    def apply(self, written: ModelSettings | None) -> ModelSettings | None:
        """The settings to use where the crew file has `written`."""
        if self.scripted:
            return ModelSettings(name=SCRIPTED)
        written_price = written.price if written else None
        if isinstance(self.model, BaseChatModel):
            return ModelSettings(name=BOUND + name_of(self.model), price=written_price)
        chosen = written
        if self.model and not (written and written.name == self.model):
            # The file's parameters are for another model, so they are dropped. Its price is kept for a
            # private server, since no price list has that server and there is no better guess.
            chosen = ModelSettings(name=self.model, price=written_price if self.base_url else None)
        if chosen and self.base_url:
            return chosen.model_copy(update={"base_url": self.base_url})
        return chosen
