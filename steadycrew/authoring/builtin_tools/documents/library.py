"""Keeping the index in step with the folder, on a thread of its own, so that no search walks the folder.

The thread polls. Change notifications would be prompter, but network drives and containers' mounts send none.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import structlog

from steadycrew.authoring.builtin_tools.documents.folder import Listing, Stamp, list_folder, stamp_of
from steadycrew.authoring.builtin_tools.documents.index import PassageIndex
from steadycrew.authoring.builtin_tools.documents.passages import Passage, passages_of
from steadycrew.core.base import valid_text
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.builtin_tools import BuiltinSettings
from steadycrew.core.text_files import read_bytes

log = structlog.get_logger("steadycrew")

_POLL_SECONDS = 1.0
# In a large folder the pause grows, so that listing it takes no more than this share of a core.
_POLL_SHARE = 0.02
# A search itself checks this many folders for files that came or went.
_FOLDERS_CHECKED = 20
# What has been read becomes searchable in batches of about this much, and before any file that is larger.
_BATCH_BYTES = 500_000
# The coarsest clock of a file system. A file written twice within one tick may keep its stamp.
_TICK_NS = 2_000_000_000


@dataclass(frozen=True)
class Found:
    passages: list[Passage]
    # A sentence for each file that couldn't be searched.
    problems: list[str]
    # Whether some files, or their changes, had not been read yet.
    is_behind: bool
    is_empty: bool


@dataclass(frozen=True)
class _Read:
    """What came of reading a file. Unless it `is_settled`, it is read again even with the same stamp."""

    stamp: Stamp
    is_settled: bool
    digest: bytes | None = None
    problem: str | None = None


class Library:
    """Nothing is read before the first search. The thread ends when the library is no longer referred to."""

    def __init__(self, root: Path, settings: BuiltinSettings) -> None:
        self._root = root
        self._settings = settings
        self._index = PassageIndex()
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._thread: threading.Thread | None = None
        self._scans_begun = self._scans_ended = 0
        # Only the thread sets what follows. It replaces each value whole, so a search needs no lock.
        self._files: dict[str, _Read] = {}
        self._problems: list[str] = []
        self._folders: dict[str, Stamp | None] = {}
        self._is_reading = False
        self._failure: str | None = None

    def search(self, query: str) -> Found:
        """No passage comes from a file that has changed or gone since it was read."""
        deadline = time.monotonic() + self._settings.index_wait_seconds
        folders = self._folders
        is_current = bool(folders) and all(stamp_of(path) == stamp for path, stamp in folders.items())
        if is_current:
            found, is_current = self._search(query)
        if not is_current:
            is_current = self._catch_up(deadline)
            found, is_whole = self._search(query)
            is_current &= is_whole
        is_behind = self._is_reading or not is_current
        return Found(found, self._problems, is_behind, self._index.snapshot.is_empty)

    def _search(self, query: str) -> tuple[list[Passage], bool]:
        """The passages that still stand, and whether those are all that were found."""
        # In this order, since the thread changes the index first: a stamp is never newer than its passages.
        files = self._files
        passages = self._index.snapshot.search(query, self._settings.max_passages)
        standing = [
            passage
            for passage in passages
            if (read := files.get(passage.file))
            and read.stamp == stamp_of(os.path.join(self._root, passage.file))
        ]
        return standing, len(standing) == len(passages)

    def _catch_up(self, deadline: float) -> bool:
        """Wait for a scan that begins after now. False if the time ran out, and it goes on without us."""
        with self._progress:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=_poll, args=(weakref.ref(self), self._wake), name="documents", daemon=True
                )
                self._thread.start()
            begun = self._scans_begun
            self._wake.set()
            has_ended = self._progress.wait_for(
                lambda: self._scans_ended > begun, deadline - time.monotonic()
            )
            if has_ended and self._failure:
                raise CrewError(self._failure)
            return has_ended

    def scan(self) -> float:
        """Bring the index up to date. Returns how long to pause before the next scan."""
        with self._progress:
            self._scans_begun += 1
        folders, failure, pause = {}, None, _POLL_SECONDS
        try:
            began = time.thread_time()
            listing = list_folder(self._root)
            pause = max(pause, (time.thread_time() - began) / _POLL_SHARE)
            self._update(listing)
            folders = dict(itertools.islice(listing.folders.items(), _FOLDERS_CHECKED))
        except CrewError as error:
            failure = error.message
        except Exception as error:
            failure = f"The documents can't be indexed: {describe(error)}. Search again."
        with self._progress:
            self._folders, self._failure, self._is_reading = folders, failure, False
            self._scans_ended = self._scans_begun
            self._progress.notify_all()
        return pause

    def _update(self, listing: Listing) -> None:
        files = {name: read for name, read in self._files.items() if name in listing.files}
        batch: dict[str, list[Passage]] = {name: [] for name in self._files if name not in files}
        due = [
            (stamp.size, name)
            for name, stamp in listing.files.items()
            if not (read := files.get(name)) or read.stamp != stamp or not read.is_settled
        ]
        batch_bytes = 0
        # The smallest first, so that a huge file holds up no other.
        for size, name in sorted(due):
            if batch and batch_bytes + size > _BATCH_BYTES:
                self._publish(batch, files, listing)
                batch, batch_bytes = {}, 0
            files[name], passages = self._read(name, listing.files[name], files.get(name))
            if passages is not None:
                batch[name] = passages
                batch_bytes += size
        self._publish(batch, files, listing)

    def _read(self, name: str, stamp: Stamp, before: _Read | None) -> tuple[_Read, list[Passage] | None]:
        """The passages are None if the index has them already."""
        is_settled = abs(time.time_ns() - stamp.changed_ns) > _TICK_NS
        limit, known = self._settings.max_document_bytes, before.digest if before else None
        if stamp.size > limit:
            problem = f"{name}: is larger than {limit:,} bytes. Split it, or raise `max_document_bytes`."
            return _Read(stamp, True, problem=problem), []
        try:
            data = read_bytes(self._root / name, limit, name)
        except CrewError as error:  # The cause may pass, so it is tried again.
            return _Read(stamp, False, problem=error.message), [] if known else None
        digest = hashlib.sha256(data).digest()
        if before and digest == known:
            return _Read(stamp, is_settled, digest, before.problem), None
        self._is_reading = True
        try:
            return _Read(stamp, is_settled, digest), passages_of(name, data)
        except CrewError as error:
            return _Read(stamp, is_settled, digest, error.message), []

    def _publish(self, batch: dict[str, list[Passage]], files: dict[str, _Read], listing: Listing) -> None:
        if batch:
            self._index.replace(batch)
        unreadable = sorted(read.problem for read in files.values() if read.problem)
        problems = [*unreadable, *sorted(listing.problems.values())]
        for problem in sorted(set(problems) - set(self._problems)):
            log.warning("A document is not searched", folder=str(self._root), problem=valid_text(problem))
        self._files, self._problems = dict(files), problems


def _poll(reference: weakref.ref[Library], wake: threading.Event) -> None:
    while library := reference():
        wake.clear()
        pause = library.scan()
        del library
        wake.wait(pause)
