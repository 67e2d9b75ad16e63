"""Small PDF files for tests."""

import pypdf
from pypdf.generic import DictionaryObject, NameObject, StreamObject

_FONT = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}


def write_pdf(path, *pages, password=None):
    """With no pages it has one without text, as a scan does."""
    writer = pypdf.PdfWriter()
    for text in pages or [""]:
        page = writer.add_blank_page(400, 400)
        font = DictionaryObject({NameObject(key): NameObject(value) for key, value in _FONT.items()})
        fonts = DictionaryObject({NameObject("/F"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content = StreamObject()
        content.set_data(f"BT /F 12 Tf 10 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password:
        writer.encrypt(password)
    writer.write(path)
