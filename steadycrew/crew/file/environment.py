"""A crew's environment variables, and the expansion of `${VAR}` in its settings."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from steadycrew.core import limits
from steadycrew.core.base import Json, digest, map_text
from steadycrew.core.errors import CrewError, MissingKeyError
from steadycrew.core.keyring import VARIABLE as _KEYS
from steadycrew.core.secrets import keep_secret
from steadycrew.core.text_files import read_text, wanted
from steadycrew.crew.file.problems import Place, Problems

# ${NAME} or ${NAME:-default}
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
# The values of these keys are prompts, templates or patterns, in which "${...}" is just text.
_NEVER_EXPANDED = {
    "system_prompt",
    "prompts",
    "prompt_template",
    "shared_prompt",
    "template",
    "patterns",
    "output_type",
}
# The values of these keys may hold secrets. The plan is stored in Redis, so they are left unexpanded until a
# worker uses them.
_EXPANDED_ON_USE = {"params", "base_url", "headers", "env", "url", "args"}
_SECRET_PARAMETER = re.compile(
    r"headers|query|(^|_)(key|secret|password|authorization|token|credentials?)(_|$)", re.IGNORECASE
)

_MEANS_KEYS = re.compile(r"^\s*(export\s+)?STEADYCREW_KEYS?\b", re.MULTILINE | re.IGNORECASE)

# The variables that `.env` files have put into the process's environment, to tell them from its own.
_from_files: dict[str, str] = {}


def read_env_file(path: Path) -> dict[str, str]:
    text = read_text(path, limits.CREW_FILE_BYTES)
    parsed = dotenv_values(stream=io.StringIO(text))
    # The parser passes over a line that it can't read. That must not turn encryption off.
    if parsed.get(_KEYS) is None and _MEANS_KEYS.search(text):
        raise CrewError(
            f"{path}: the line with the keys of encryption can't be read. Write it as {_KEYS}=KEY, and close"
            " any quotes on it and before it."
        )
    return {name: value for name, value in parsed.items() if value is not None}


def load_env_file(folder: Path) -> dict[str, str]:
    """Read `folder/.env`. Variables that the process lacks are also set in it, for users' code to see."""
    path = folder / ".env"
    values = read_env_file(path) if wanted(path).is_file() else {}
    for name, value in values.items():
        if name not in os.environ or (name == _KEYS and not os.environ[name]):
            os.environ[name] = _from_files[name] = value
    return values


class Environment:
    """The variables of the process, then of the crew's `.env`, then of the working directory's `.env`."""

    def __init__(self, folder: Path) -> None:
        own = load_env_file(folder)
        self._own = load_env_file(Path.cwd()) | own

    def export(self, variables: dict[str, str]) -> None:
        """Add a LangGraph project's variables, which come before those of any `.env`.

        Its code reads `os.environ`, so the values are set there, over those that other files have set.
        """
        self._own |= variables
        for name, value in self._own.items():
            if os.environ.get(name) in (None, _from_files.get(name)):
                os.environ[name] = _from_files[name] = value

    def get(self, name: str) -> str | None:
        """The variable's value, or None.

        A value that some `.env` put into the process doesn't count as the process's own. So two crews on one
        worker each get the value in their own `.env`, and never the other's.
        """
        value = os.environ.get(name)
        return self._own.get(name) if value in (None, _from_files.get(name)) else value

    def key(self, name: str) -> str | None:
        """An API key, or None if it is unset or blank. It is kept out of error messages from now on."""
        value = (self.get(name) or "").strip()
        keep_secret(value)
        return value or None

    def expand(self, value: Any) -> Any:
        return map_text(value, lambda text: _VARIABLE.sub(self._substitute, text))

    def expand_secrets(self, value: Any) -> Any:
        """Expand, and keep the values out of error messages from now on."""
        expanded = self.expand(value)
        map_text(expanded, keep_secret)
        return expanded

    def expand_parameters(self, params: Json) -> Json:
        """Expand a model's or a program's parameters. Those whose names suggest a secret are kept secret."""
        return {
            name: self.expand_secrets(value) if _SECRET_PARAMETER.search(name) else self.expand(value)
            for name, value in params.items()
        }

    def _substitute(self, found: re.Match[str]) -> str:
        value = self.get(found[1])
        if value is None and found[2] is None:
            raise MissingKeyError(
                f"{found[1]} is not set. Set it in the environment or in the crew's .env, or give"
                f" it a default: ${{{found[1]}:-value}}."
            )
        return value or found[2] or ""

    def expand_settings(self, data: Any, problems: Problems, place: Place = ()) -> Any:
        """Expand the variables in a crew file's data. One that is not set is added to `problems`."""
        if isinstance(data, dict):
            return {key: self._expand_entry(value, problems, (*place, key)) for key, value in data.items()}
        if isinstance(data, list):
            return [self.expand_settings(item, problems, (*place, index)) for index, item in enumerate(data)]
        try:
            return self.expand(data)
        except MissingKeyError as error:
            problems.add(place, error.message)
            return data

    def _expand_entry(self, value: Any, problems: Problems, place: Place) -> Any:
        parent, key = place[:-1], place[-1]
        # In these sections the keys are names that the user chose, so an agent may be called "template".
        if parent in (("agents",), ("teams",), ("mcp_servers",), ("schedules",)) or parent[-1:] == ("tools",):
            return self.expand_settings(value, problems, place)
        if key in _NEVER_EXPANDED or (place[0] == "schedules" and key in ("message", "input", "context")):
            return value
        # The arguments of a plug-in or a callable are passed on as they are, with no later chance to expand.
        is_argument = "with" in place or "kw_args" in place
        if key not in _EXPANDED_ON_USE or is_argument:
            return self.expand_settings(value, problems, place)
        if key == "base_url" or place[0] == "notify":
            self.expand_settings(value, problems, place)  # Only to report an unset variable now.
        return value

    def withhold_secrets(self, params: Json, base_url: str | None) -> tuple[Json, str | None]:
        """Replace the secrets that the file spells out with variables, so that the stored plan holds none.

        The variables exist only in this object. Every worker that loads the file makes the same ones.
        """
        # The URL without any user and password. The variables are named after it, and not after a secret.
        address = re.sub(r"(?<=://)[^/]*@", "", base_url or "")

        def hidden(value: Any, *path: str) -> Any:
            if isinstance(value, dict):
                return {key: hidden(item, *path, key) for key, item in value.items()}
            if not isinstance(value, str) or _VARIABLE.search(value):
                return value
            name = f"STEADYCREW_SECRET_{digest(address, path, length=8).upper()}"
            self._own[name] = value
            return f"${{{name}}}"

        kept = {
            name: hidden(value, name) if _SECRET_PARAMETER.search(name) else value
            for name, value in params.items()
        }
        url_has_password = address != (base_url or "")
        return kept, hidden(base_url, "base_url") if url_has_password else base_url
