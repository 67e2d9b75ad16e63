"""Making the plug-ins and middleware that a crew file names, and checking the functions that it names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from langchain_core.embeddings import Embeddings

from steadycrew.authoring.agents import AgentMiddleware
from steadycrew.authoring.plugins import CharacterCounter, RateLimiter, SessionStore, TokenCounter
from steadycrew.core.errors import CrewError
from steadycrew.core.eviction import BUILT_IN, EvictionStrategy
from steadycrew.core.settings.sections import Guardrails, PluginSettings
from steadycrew.core.suggestions import nearest
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import CrewFile

_BUILT_IN_MIDDLEWARE = {
    "metrics": "steadycrew.middleware:MetricsMiddleware",
    "tenant_isolation": "steadycrew.middleware:TenantIsolationMiddleware",
    "circuit_breaker": "steadycrew.middleware:CircuitBreakerMiddleware",
    "opentelemetry": "steadycrew.middleware:OpenTelemetryMiddleware",
}


@dataclass
class Plugins:
    """A crew's plug-in objects. They are code, so they aren't in the plan, and no turn is pinned to them."""

    counter: TokenCounter
    # None unless the crew has a strategy of its own. A built-in one is named in the plan.
    eviction: EvictionStrategy | None
    embeddings: Embeddings | None
    store: SessionStore | None
    limiter: RateLimiter | None
    # Each agent's middleware, the outermost first.
    middleware: dict[str, Sequence[AgentMiddleware]] = field(default_factory=dict)

    def closable(self) -> list[Any]:
        """The plug-ins that have a `close` or an `aclose` method, each listed once.

        The worker closes them in reverse order. The store comes first, so that it is closed last.
        """
        own = [self.store, self.embeddings, self.limiter, self.counter, self.eviction]
        every = [*own, *chain(*self.middleware.values())]
        by_identity = {id(one): one for one in every if hasattr(one, "close") or hasattr(one, "aclose")}
        return list(by_identity.values())


class PluginLoader:
    """Imports what a crew file names. A failure is added to `problems`, so that loading can go on."""

    def __init__(self, importer: Importer, problems: Problems) -> None:
        self._importer = importer
        self._problems = problems

    def crew_plugins(self, file: CrewFile) -> Plugins:
        """The plug-ins of the crew as a whole. Each agent's middleware is added when it is compiled."""
        counter = self.plugin(file.context.token_counter, ("context", "token_counter"), "count")
        return Plugins(
            counter=counter or CharacterCounter(),
            embeddings=self.plugin(file.session.embeddings, ("session", "embeddings"), "aembed_query"),
            store=self.plugin(file.session.store, ("session", "store"), "save", "load", "delete"),
            limiter=self.plugin(file.policy.rate_limiter, ("policy", "rate_limiter"), "acquire", "release"),
            eviction=self._eviction(file.context.eviction),
        )

    def plugin(self, settings: PluginSettings | None, place: Place, *methods: str) -> Any:
        """The plug-in's object, which must have `methods`. None if there is none, or it can't be made."""
        if settings:
            with self._problems.at(*place):
                return self._make(settings, place, *methods)
        return None

    def _make(self, settings: PluginSettings, place: Place, *methods: str) -> Any:
        made = self._importer.plugin(settings, *methods)
        if settings.arguments and made is self._importer.resolve(settings.use):
            message = f'these are not used, since "{settings.use}" is an object already. Name its class.'
            self._problems.warn((*place, "with"), message)
        return made

    def _eviction(self, strategy: PluginSettings) -> Any:
        place, name = ("context", "eviction_strategy"), strategy.use
        if _is_import_path(name):
            return self.plugin(strategy, place, "order")
        if name not in BUILT_IN:
            self._problems.add(place, f'there is no strategy "{name}".' + nearest(name, BUILT_IN))
        elif strategy.arguments:
            self._problems.add((*place, "with"), f'the strategy "{name}" takes no arguments. Remove them.')
        return None

    def middleware(self, entries: Sequence[PluginSettings], place: Place) -> list[AgentMiddleware]:
        made = []
        for index, entry in enumerate(entries):
            with self._problems.at(*place, index):
                if entry.use in _BUILT_IN_MIDDLEWARE:
                    entry = entry.model_copy(update={"use": _BUILT_IN_MIDDLEWARE[entry.use]})
                elif not _is_import_path(entry.use):
                    hint = nearest(entry.use, _BUILT_IN_MIDDLEWARE)
                    raise CrewError(f'there is no built-in middleware "{entry.use}".{hint}')
                made.append(self._make(entry, (*place, index), "before_invoke", "after_invoke", "on_error"))
        return made

    def check_function(self, path: str | None, place: Place) -> None:
        """Report a path that leads to no function now, and not in the middle of a turn."""
        if path:
            with self._problems.at(*place):
                self._importer.function(path)

    def check_guardrails(self, guardrails: Guardrails, place: Place) -> None:
        for side, rules in (("input", guardrails.input), ("output", guardrails.output)):
            for index, rule in enumerate(rules):
                self.check_function(rule.check, (*place, "guardrails", side, index, "check"))


def _is_import_path(name: str) -> bool:
    return ":" in name or "." in name
