"""Listing the files of a folder that are to be searched."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from steadycrew.core.errors import CrewError
from steadycrew.core.text_files import wanted

_DOCUMENTS = {"", ".md", ".markdown", ".mdx", ".txt", ".text", ".rst", ".adoc", ".csv", ".tsv", ".pdf"}
# Pictures go with Markdown, and Windows leaves the others about. Nobody expects them to be searched.
_PICTURES = {".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico"}
_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}
# "~$" starts the name of Word's lock on an open file.
_HIDDEN = (".", "~$")
# Kubernetes mounts a ConfigMap or a Secret as links into this folder.
_MOUNTED = "..data"


class Stamp(NamedTuple):
    """What changes when a file does, or when a folder gains or loses one."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


@dataclass
class Listing:
    """Files and problems go by the name within the folder. Folders go by path, the shallowest first."""

    files: dict[str, Stamp] = field(default_factory=dict)
    folders: dict[str, Stamp | None] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def check_folder(root: Path) -> None:
    if not os.path.isdir(root):
        raise CrewError(
            f"search_documents has no folder {wanted(root)}. Create it, or correct `builtin_tools.documents`."
        )


def list_folder(root: Path) -> Listing:
    check_folder(root)
    listing = Listing()
    waiting = deque([(str(root), "")])
    while waiting:
        folder, prefix = waiting.popleft()
        # The stamp is taken first, so that a file which arrives during the listing shows as a change.
        listing.folders[folder] = stamp_of(folder)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = prefix + entry.name
                    if entry.name.startswith(_HIDDEN) or entry.name.lower() in _LITTER:
                        continue
                    if entry.is_symlink() and not _is_mounted(root, name):
                        _note_link(root, name, listing)
                    elif entry.is_dir():
                        waiting.append((entry.path, f"{name}/"))
                    else:
                        _note_file(entry, name, listing)
        except OSError as error:
            name = prefix or f"{root.name}/"
            listing.problems[name] = f"{name}: can't be listed ({error.strerror}). Check its permissions."
    return listing


def _note_file(entry: os.DirEntry[str], name: str, listing: Listing) -> None:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _PICTURES:
        return
    if suffix not in _DOCUMENTS:
        listing.problems[name] = f"{name}: is not Markdown, text or PDF. Export it as one of them."
    elif stamp := stamp_of(entry.path):
        listing.files[name] = stamp
    elif not os.access(os.path.dirname(entry.path), os.X_OK):
        listing.problems[name] = f"{name}: can't be read. Check the permissions of its folder."


def _note_link(root: Path, name: str, listing: Listing) -> None:
    """No link is followed. What it leads to is either searched under its own name, or not to be searched."""
    target, real_root = Path(os.path.realpath(root / name)), os.path.realpath(root)
    if not target.is_relative_to(real_root):
        cause = "out of the folder"
    elif any(part.startswith(_HIDDEN) for part in target.relative_to(real_root).parts):
        cause = "to a hidden file"
    elif not os.path.exists(target):
        cause = "nowhere"
    else:
        return
    listing.problems[name] = f"{name}: is a link that leads {cause}. Put a copy in its place."


def _is_mounted(root: Path, name: str) -> bool:
    if "/" in name:
        return False
    mounted = Path(os.path.realpath(root / _MOUNTED))
    is_inside = mounted.parent == Path(os.path.realpath(root))
    return is_inside and Path(os.path.realpath(root / name)) == mounted / name
