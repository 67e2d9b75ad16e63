"""The folder that holds the local servers' data, ports and locks."""

from __future__ import annotations

import json
import os
from pathlib import Path

import platformdirs

from steadycrew.worker.local.binaries import Binaries
from steadycrew.worker.local.processes import RedisServer, TemporalServer, free_ports, port_is_free

_PORT_NAMES = ("temporal", "ui", "http", "redis")

# Enough to ask after servers or stop them: only starting one needs its real location.
_UNLOCATED = Binaries(temporal=Path("temporal"), redis=Path("redis-server"))


class Home:
    def __init__(self, folder: str | Path | None = None) -> None:
        chosen = folder or os.environ.get("STEADYCREW_HOME") or platformdirs.user_data_path("steadycrew")
        self.folder = Path(chosen).expanduser().absolute()
        # Held while joining, leaving, starting or stopping, so that none of these overlap.
        self.gate_lock = self.folder / "gate.lock"
        # Held, shared, by every user of the servers.
        self.users_lock = self.folder / "users.lock"
        # Held by the keeper for as long as it lives.
        self.keeper_lock = self.folder / "keeper.lock"
        self.keeper_log = self.folder / "keeper.log"
        # Present from when both servers answer until they are told to stop.
        self.ready_mark = self.folder / "ready"
        self._ports_file = self.folder / "ports.json"

    def servers(self, binaries: Binaries = _UNLOCATED) -> tuple[TemporalServer, RedisServer]:
        port, ui_port, http_port, redis_port = self._saved_ports()
        return (
            TemporalServer(
                binaries.temporal, self.folder / "temporal", port=port, ui_port=ui_port, http_port=http_port
            ),
            RedisServer(binaries.redis, self.folder / "redis", port=redis_port),
        )

    def choose_ports(self) -> None:
        """Keep each port that is free or already ours, so that links to the UI stay good."""
        saved = self._saved_ports()
        ours = {port for server in self.servers() if server.running for port in server.ports}
        spare = [port for port in free_ports(2 * len(saved)) if port not in saved]
        chosen = [port if port and (port in ours or port_is_free(port)) else spare.pop() for port in saved]
        draft = self._ports_file.with_suffix(".new")
        draft.write_text(json.dumps(dict(zip(_PORT_NAMES, chosen, strict=True))))
        draft.replace(self._ports_file)

    def _saved_ports(self) -> list[int]:
        try:
            saved = json.loads(self._ports_file.read_text())
            return [int(saved[name]) for name in _PORT_NAMES]
        except (OSError, ValueError, KeyError, TypeError):
            return [0] * len(_PORT_NAMES)
