"""What a graph's store searches by meaning with: the index in `langgraph.json`, or `session.embeddings`."""

from __future__ import annotations

from dataclasses import dataclass

from langchain_core.embeddings import Embeddings
from langgraph.store.base import ensure_embeddings

from steadycrew.core.base import digest
from steadycrew.core.errors import CrewError
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.file.source import CrewSource

# LangGraph's path for the whole of an item.
_WHOLE_ITEM = ["$"]


@dataclass(frozen=True)
class SearchIndex:
    embeddings: Embeddings
    # Stands for the embedding model, so that the vectors of an earlier one are never compared with its own.
    model_id: str
    # The parts of an item to embed, unless its `put` names others.
    fields: list[str]


def search_index(source: CrewSource, importer: Importer, embeddings: Embeddings | None) -> SearchIndex | None:
    """`embeddings` is the crew's plug-in. A fault in the project's index is added to its problems."""
    if source.project and (index := source.project.index):
        with source.project.problems.at("store", "index", "embed"):
            own = _embeddings(index.embed, importer)
            return SearchIndex(own, digest(index.embed), index.fields or _WHOLE_ITEM)
    if embeddings and (settings := source.file.session.embeddings):
        return SearchIndex(embeddings, digest(settings.use, settings.arguments), _WHOLE_ITEM)
    return None


def _embeddings(written: str, importer: Importer) -> Embeddings:
    """`written` is `provider:model`, or the path of an `Embeddings` or of a function that embeds texts."""
    if ".py:" in written:
        found = importer.resolve(written)
        return found if isinstance(found, Embeddings) else ensure_embeddings(importer.function(written))
    try:
        return ensure_embeddings(written)
    except Exception as error:
        raise CrewError(
            f'the embeddings "{written}" can\'t be made: {importer.blame(error)}. Write provider:model, and'
            " check that the provider's package is installed and its key is set."
        ) from None
