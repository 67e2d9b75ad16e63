"""The text of a job description or a résumé."""

from __future__ import annotations

import io
import unicodedata
from pathlib import Path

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
        text = _pdf_text(data, path) if is_pdf else decode_text(data, str(path))
    except CrewError as error:
        raise UsageError(error.message) from None
    if not text.strip():
        raise UsageError(f"{path} is empty. Give a document with text in it.")
    # PDFs are full of ligatures, which would hide words such as "Airflow".
    return unicodedata.normalize("NFKC", text).strip()


def _pdf_text(data: bytes, path: Path) -> str:
    try:
        import pypdf
    except ImportError:
        raise UsageError(f'Reading {path} needs the pdf extra: pip install "steadycrew[pdf]".') from None
    try:
        text = "\n".join(page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages)
    except pypdf.errors.FileNotDecryptedError:
        raise UsageError(f"{path} needs a password. Save a copy without one.") from None
    except Exception as error:
        # A damaged file makes pypdf raise built-in errors as well as its own.
        raise UsageError(f"{path} can't be read as a PDF ({error}). Export it again.") from None
    if not text.strip():
        raise UsageError(f"{path} has no text, so it is probably a scan. Run OCR on it, or give Markdown.")
    return text
