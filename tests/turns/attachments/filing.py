"""A crew whose code reads attachments, and files to send it."""

import base64
import hashlib
import io
import random

import pypdf
from pypdf.generic import DictionaryObject, NameObject, StreamObject

CLERK = "agents: {clerk: {tools: [read_attachment, tools:weigh, tools:weigh_later]}}\n"
CODE = {
    "tools.py": """
    import hashlib
    from langchain.agents import create_agent
    from steadycrew import read_attachment, tool_context

    def weigh(name: str) -> str:
        "Hash a file."
        return hashlib.md5(tool_context().attachments[name].read()).hexdigest()

    async def weigh_later() -> list:
        "Hash every file."
        return [
            [one.name, one.mime_type, one.size, hashlib.md5(await one.aread()).hexdigest()]
            for one in tool_context().attachments
        ]

    async def custom(state):
        return " ".join(f"{one.name}={one.read().decode()}" for one in tool_context().attachments) or "none"

    def graph(model):
        return create_agent(model, [read_attachment, weigh])
    """
}
CUSTOM = "agents: {clerk: {type: custom, handler: tools:custom}}\n"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def noise(size):
    return random.Random(size).randbytes(size)


def md5(data):
    return hashlib.md5(data).hexdigest()


def pdf(*pages):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    fonts = {NameObject("/F"): DictionaryObject({NameObject(k): NameObject(v) for k, v in font.items()})}
    for text in pages:
        page, content = writer.add_blank_page(400, 400), StreamObject()
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): DictionaryObject(fonts)})
        content.set_data(f"BT /F 12 Tf 10 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    writer.write(file)
    return file.getvalue()


async def holders(lab, data):
    """The key of each copy that Redis has of this content."""
    start = base64.b64encode(data[:48]).decode()
    keys = [key async for key in lab.redis.scan_iter("*:whole", 1000)]
    return [key for key in keys for value in await lab.redis.hvals(key) if value.startswith(start)]
