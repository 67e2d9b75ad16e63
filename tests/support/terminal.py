"""Typing at the command line."""

import contextlib
import os
import pty

from tests.support.forks import start_steadycrew
from tests.support.lab import ROOT, eventually


class Terminal:
    """A command on a pseudo-terminal."""

    async def start(self, lab, *arguments):
        self.master, slave = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = await start_steadycrew(
            *arguments, env=lab.env | {"TERM": "xterm"}, cwd=ROOT, **streams
        )
        lab._processes.append(self.process)
        os.close(slave)
        os.set_blocking(self.master, False)
        self.screen, self._seen = b"", 0
        return self

    async def shows(self, text):
        def found():
            with contextlib.suppress(OSError):
                self.screen += os.read(self.master, 65536)
            return self.screen.find(text.encode(), self._seen) + 1

        self._seen = await eventually(found, 90)

    def type(self, text):
        os.write(self.master, text.encode())
