"""A crew's environment: the process's, then its `.env`; and `${VAR}` in settings."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from steadycrew.core import limits
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import MissingKeyError
from steadycrew.core.secrets import keep_secret
from steadycrew.core.text_files import read_text
from steadycrew.crew.file.problems import Place, Problems

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_PROMPTS = {
    "system_prompt",
    "prompts",
    "prompt_template",
    "shared_prompt",
    "template",
    "patterns",
    "output_type",
}
# These may hold secrets, so they keep their variables until a worker uses them.
_EXPANDED_ON_USE = {"params", "base_url", "headers", "env", "url", "args"}
_SECRET_PARAMETER = re.compile(
    r"headers|query|(^|_)(key|secret|password|authorization|token|credentials?)(_|$)", re.IGNORECASE
)

# What `.env` files have put into the process's environment.
_from_files: dict[str, str] = {}


def load_env_file(folder: Path) -> dict[str, str]:
    """Read `folder/.env`, and set the variables that aren't set, for the user's own code to see."""
    path = folder / ".env"
    if not path.is_file():
        return {}
    parsed = dotenv_values(stream=io.StringIO(read_text(path, limits.CREW_FILE_BYTES)))
    values = {name: value for name, value in parsed.items() if value is not None}
    for name, value in values.items():
        if name not in os.environ:
            os.environ[name] = _from_files[name] = value
    return values


class Environment:
    def __init__(self, folder: Path) -> None:
        own = load_env_file(folder)
        self._own = load_env_file(Path.cwd()) | own

    def get(self, name: str) -> str | None:
        """Two crews on one worker each get the value in their own `.env`, and never the other's."""
        value = os.environ.get(name)
        return self._own.get(name) if value in (None, _from_files.get(name)) else value

    def key(self, name: str) -> str | None:
        value = (self.get(name) or "").strip()
        keep_secret(value)
        return value or None

    def expand(self, value: Any) -> Any:
        return _map_text(value, lambda text: _VARIABLE.sub(self._substitute, text))

    def expand_secrets(self, value: Any) -> Any:
        """Expand, and keep the values out of error messages from now on."""
        expanded = self.expand(value)
        _map_text(expanded, keep_secret)
        return expanded

    def expand_parameters(self, params: Json) -> Json:
        return {
            name: self.expand_secrets(value) if _SECRET_PARAMETER.search(name) else self.expand(value)
            for name, value in params.items()
        }

    def _substitute(self, found: re.Match[str]) -> str:
        value = self.get(found[1])
        if value is None and found[2] is None:
            raise MissingKeyError(
                f"{found[1]} is not set. Set it in the environment or in the crew's .env, or give"
                " it a default:"
                f" ${{{found[1]}:-value}}."
            )
        return value or found[2] or ""

    def expand_settings(self, data: Any, problems: Problems, place: Place = ()) -> Any:
        if isinstance(data, dict):
            named = place in (("agents",), ("teams",), ("mcp_servers",)) or place[-1:] == ("tools",)
            return {
                key: value
                if key in _PROMPTS and not named
                else self._setting(value, problems, (*place, key), named)
                for key, value in data.items()
            }
        if isinstance(data, list):
            return [self.expand_settings(item, problems, (*place, index)) for index, item in enumerate(data)]
        try:
            return self.expand(data)
        except MissingKeyError as error:
            problems.add(place, error.message)
            return data

    def _setting(self, value: Any, problems: Problems, place: Place, named: bool) -> Any:
        if named or place[-1] not in _EXPANDED_ON_USE or "with" in place or "kw_args" in place:
            return self.expand_settings(value, problems, place)
        if place[-1] == "base_url":
            self.expand_settings(value, problems, place)
        return value

    def withhold_secrets(self, params: Json, base_url: str | None) -> tuple[Json, str | None]:
        """Swap secrets that the file spells out for variables, so that the stored plan doesn't hold them."""

        def hidden(value: Any, *path: str) -> Any:
            if isinstance(value, dict):
                return {key: hidden(item, *path, key) for key, item in value.items()}
            if not isinstance(value, str) or _VARIABLE.search(value):
                return value
            name = f"STEADYCREW_SECRET_{digest(address, path, length=8).upper()}"
            self._own[name] = value
            return f"${{{name}}}"

        address = re.sub(r"(?<=://)[^/]*@", "", base_url or "")
        kept = {
            name: hidden(value, name) if _SECRET_PARAMETER.search(name) else value
            for name, value in params.items()
        }
        return kept, base_url if address == (base_url or "") else hidden(base_url, "base_url")


def _map_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
