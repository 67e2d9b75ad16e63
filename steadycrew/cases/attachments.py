"""A turn's attachments as entries of a case, and back."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from pathlib import Path

from steadycrew.cases.format import Case, CaseFile, stated
from steadycrew.core import limits
from steadycrew.core.attachments.stored import Attachment, Upload, uploads_of
from steadycrew.core.base import Json, changed, jsonable
from steadycrew.core.errors import CrewError, LimitError, UsageError
from steadycrew.core.text_files import read_bytes
from steadycrew.core.wire.stored import AttachmentInfo
from steadycrew.turns.forks.attachments import Files


def why_left_out(files: Files, *, is_guarded: bool) -> str | None:
    """A note for a case that can't hold its files. What a guardrail would take out must not be committed."""
    if is_guarded:
        why = "no guardrail has checked them"
    elif sum(one.size for one in files.all) > limits.RECORDED_ATTACHMENTS_BYTES:
        why = f"they are over {limits.RECORDED_ATTACHMENTS_BYTES // limits.MB} MB"
    else:
        return None
    return f"The attachments are left out, as {why}. If code reads them, add `attachments: [FILE]`."


async def as_entries(files: Files, infos: Sequence[AttachmentInfo]) -> list[Json]:
    return [
        stated(CaseFile, name=info.name, mime_type=info.mime_type, **_content(await files.read(info)))
        for info in infos
    ]


def _content(data: bytes) -> Json:
    text = data.decode(errors="replace")
    is_plain = text.encode() == data and all(line.isprintable() for line in text.split("\n"))
    return {"text": text} if is_plain else {"base64": base64.b64encode(data).decode()}


def with_content(entry: CaseFile, folder: Path) -> CaseFile:
    """The entry with the file that its `path` names. Raises `CrewError` for any fault."""
    if entry.path is not None:
        path = folder / Path(entry.path).expanduser()
        encoded = base64.b64encode(read_bytes(path, limits.ATTACHMENTS_BYTES, entry.path)).decode()
        entry = changed(entry, name=entry.name or path.name, base64=encoded, path=None)
    try:
        _upload(entry)
    except (UsageError, LimitError) as error:
        raise CrewError(error.message) from None
    except ValueError:
        raise CrewError("this is not valid base64. Encode the file anew, or give its `path`.") from None
    return entry


def _upload(entry: CaseFile) -> Upload:
    if entry.base64 is None:
        data = jsonable(entry.text).encode()
    else:
        data = base64.b64decode("".join(entry.base64.split()), validate=True)
    return uploads_of([Attachment(entry.name or "", data, entry.mime_type)])[0]


def files_in(case: Case) -> Files | None:
    earlier, own = [*map(_upload, case.earlier_attachments)], [*map(_upload, case.attachments)]
    contents = {one.info.sha256: one.data for one in [*earlier, *own]}

    async def read(info: AttachmentInfo) -> bytes:
        return contents[info.sha256]

    return Files([one.info for one in earlier], [one.info for one in own], read) if contents else None
