"""The text of a job description or a résumé."""

from __future__ import annotations

import unicodedata
from pathlib import Path

from steadycrew.authoring.builtin_tools.file_text import pdf_pages
from steadycrew.core.text_files import decode_text, read_bytes
from steadycrew.errors import CrewError, UsageError

_MAX_BYTES = 20_000_000


def read_document(path: Path) -> str:
    try:
        data = read_bytes(path, _MAX_BYTES, str(path))
        if data.startswith(b"PK\x03\x04"):
            raise UsageError(f"{path} is a Word file or another archive. Export it as PDF or plain text.")
        if data.startswith(b"{\\rtf"):
            raise UsageError(f"{path} is a rich text file. Export it as PDF or plain text.")
        is_pdf = data.startswith(b"%PDF-") or (path.suffix.lower() == ".pdf" and data)
        text = "\n".join(pdf_pages(str(path), data)) if is_pdf else decode_text(data, str(path))
    except CrewError as error:
        raise UsageError(error.message) from None
    if not text.strip():
        raise UsageError(f"{path} is empty. Give a document with text in it.")
    # PDFs are full of ligatures, which would hide words such as "Airflow".
    return unicodedata.normalize("NFKC", text).strip()
