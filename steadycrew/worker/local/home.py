"""The folder that holds the local servers' data, ports and locks."""

from __future__ import annotations

import json
import os
from pathlib import Path

import platformdirs

from steadycrew.worker.local.binaries import Binaries
from steadycrew.worker.local.processes import RedisServer, TemporalServer, free_ports, port_is_free

_PORT_NAMES = ("temporal", "ui", "http", "redis")

# Stand-ins for the programs. Only starting a server needs their real paths; checking or stopping it doesn't.
_UNLOCATED = Binaries(temporal=Path("temporal"), redis=Path("redis-server"))


class Home:
    def __init__(self, folder: str | Path | None = None) -> None:
        chosen = folder or os.environ.get("STEADYCREW_HOME") or platformdirs.user_data_path("steadycrew")
        self.folder = Path(chosen).expanduser().absolute()
        # A process holds this while it joins, leaves, starts or stops the servers, so that none overlap.
        self.gate_lock = self.folder / "gate.lock"
        # Every user of the servers holds this as a shared lock.
        self.users_lock = self.folder / "users.lock"
        # The keeper holds this for as long as it lives.
        self.keeper_lock = self.folder / "keeper.lock"
        self.keeper_log = self.folder / "keeper.log"
        # This file exists from when both servers answer until they are told to stop.
        self.ready_mark = self.folder / "ready"
        self._ports_file = self.folder / "ports.json"

    @property
    def has_been_used(self) -> bool:
        return os.path.exists(self._ports_file)

    def servers(self, binaries: Binaries = _UNLOCATED) -> tuple[TemporalServer, RedisServer]:
        port, ui_port, http_port, redis_port = self._saved_ports()
        return (
            TemporalServer(
                binaries.temporal, self.folder / "temporal", port=port, ui_port=ui_port, http_port=http_port
            ),
            RedisServer(binaries.redis, self.folder / "redis", port=redis_port),
        )

    def choose_ports(self) -> None:
        """Save the ports to use. Those of the last run are kept if possible, to keep UI links working."""
        saved = self._saved_ports()
        ours = {port for server in self.servers() if server.running for port in server.ports}
        spare = [port for port in free_ports(2 * len(saved)) if port not in saved]
        chosen = []
        for port in saved:
            is_usable = port != 0 and (port in ours or port_is_free(port))
            chosen.append(port if is_usable else spare.pop())
        draft = self._ports_file.with_suffix(".new")
        draft.write_text(json.dumps(dict(zip(_PORT_NAMES, chosen, strict=True))))
        draft.replace(self._ports_file)

    def _saved_ports(self) -> list[int]:
        """The ports in the order of `_PORT_NAMES`. All are 0 if none have been chosen yet."""
        try:
            saved = json.loads(self._ports_file.read_text())
            return [int(saved[name]) for name in _PORT_NAMES]
        except (OSError, ValueError, KeyError, TypeError):
            return [0] * len(_PORT_NAMES)
