"""The code of studio.yaml: a tool's image, and a graph's custom events, vectors and Agent Inbox request."""

from langchain_core.embeddings import Embeddings
from langgraph.config import get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from ledger import note


def photo() -> list:
    """Show the damage."""
    return ["The parcel", b"\x89PNG\r\n\x1a\n" + bytes(16)]


class Letters(Embeddings):
    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        if text != "Go":
            note(f"embed {text}")
        return [float(letter in text) for letter in "cdo"]


def file_away(state):
    for pet in ("a dog", "a cat"):
        get_store().put(("pets",), pet, {"text": pet}, index=["text"])


def review(state):
    get_stream_writer()({"stage": "asking"})
    request = {"action": "refund", "args": {"order": 7}}
    (answer,) = interrupt([{"action_request": request, "config": {"allow_edit": True}}])
    best = get_store().search(("pets",), query="cats", limit=1)[0]
    get_stream_writer()({"stage": "answered"})
    return {"messages": [("ai", f"{answer['type']} {answer['args']['args']['order']}, {best.key}")]}


archivist = StateGraph(MessagesState).add_sequence([file_away, review]).add_edge(START, "file_away")
