"""The text in a file that a tool reads for a model."""

from __future__ import annotations

import io

from steadycrew.core.base import valid_text
from steadycrew.core.errors import CrewError
from steadycrew.core.text_files import decode_text


def is_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf")


def pages_of(name: str, data: bytes) -> list[str]:
    """The text of each page of a PDF. A text file is one page. Raises `CrewError` if it can't be read."""
    return pdf_pages(name, data) if is_pdf(name) else [decode_text(data, name)]


def pdf_pages(name: str, data: bytes) -> list[str]:
    import pypdf  # It is slow to import, and most crews never need it.

    try:
        pages = [valid_text(page.extract_text()) for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise CrewError(f"{name}: needs a password. Save a copy without one.") from None
    except Exception as error:  # For a damaged file, pypdf raises built-in errors as well as its own.
        raise CrewError(f"{name}: can't be read as a PDF ({error}). Export it again.") from None
    if not any(map(str.strip, pages)):
        raise CrewError(f"{name}: has no text, so it is probably a scan. Run OCR on it.")
    return pages
