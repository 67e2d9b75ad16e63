"""An index of passages in memory, on Tantivy, which ranks them by BM25.

To score every passage that has a common word would take longer the more documents there are. So a search
first picks candidates by its rarest words, and then ranks those alone by all of its words.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import astuple

from tantivy import (
    Document,
    Filter,
    Index,
    Occur,
    Query,
    SchemaBuilder,
    Searcher,
    TextAnalyzer,
    TextAnalyzerBuilder,
    Tokenizer,
)

from steadycrew.authoring.builtin_tools.documents.passages import Passage
from steadycrew.core.words import words_to_index, words_to_look_up

_CANDIDATES = 40
# How many matches of a word with a passage are scored to pick the candidates.
_MOST_MATCHES = 15_000
_MOST_WORDS = 64
# A passage that scores less than this share of the best one has only the query's least telling words.
_LEAST_SHARE = 0.1
_LESSER_WEIGHT = 0.2
# The least that Tantivy accepts.
_WRITER_BYTES = 15_000_000
# Each of these has a script to itself, so no document's language has to be known.
_STEMMED = ("english", "russian", "greek", "arabic")

_SCHEMA = (
    SchemaBuilder()
    .add_unsigned_field("id", indexed=True, fast=True)
    .add_text_field("file", tokenizer_name="raw", index_option="basic")
    .add_text_field("words", tokenizer_name="stems", index_option="freq")
    .add_bytes_field("passage", stored=True)
    .build()
)


class PassageIndex:
    """One thread updates it, while any number search it."""

    def __init__(self) -> None:
        self._index = Index(_SCHEMA)
        self._index.register_tokenizer("stems", _stemmer())
        self._index.config_reader("manual")
        self._ids = itertools.count()
        self.snapshot = Snapshot(self._index.searcher())

    def replace(self, files: dict[str, list[Passage]]) -> None:
        """Give each of these files its new passages, all at once."""
        with self._index.writer(_WRITER_BYTES, num_threads=1) as writer:
            for name, passages in files.items():
                # JSON can spell a file's name even if it is not valid Unicode.
                key = json.dumps(name)
                writer.delete_documents_by_term("file", key)
                for passage in passages:
                    words = words_to_index(f"{os.path.splitext(name)[0]}. {passage.headings}. {passage.text}")
                    document = Document(file=key, words=" ".join(words))
                    document.add_unsigned("id", next(self._ids))
                    document.add_bytes("passage", json.dumps(astuple(passage)).encode())
                    writer.add_document(document)
        self._index.reload()
        self.snapshot = Snapshot(self._index.searcher())


class Snapshot:
    """The index as it was at one moment."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._best_by_common_word: dict[tuple[str, int], list[int]] = {}
        self.is_empty = not searcher.num_docs

    def search(self, query: str, limit: int) -> list[Passage]:
        weights = _weights(query)
        counts = {word: count for word in weights if (count := self._searcher.doc_freq("words", word))}
        words = sorted(counts, key=counts.__getitem__)[:_MOST_WORDS]
        if not words:
            return []
        clauses = [(Occur.Should, Query.boost_query(_having(word), weights[word])) for word in words]

        wanted = max(_CANDIDATES, 3 * limit)
        rare = sum(total <= _MOST_MATCHES for total in itertools.accumulate(map(counts.__getitem__, words)))
        candidates = self._best(Query.boolean_query(clauses[:rare]), wanted)
        for word in words[rare:]:
            if len(candidates) < wanted:
                candidates += self._best_with(word, wanted)

        among = Query.const_score_query(Query.term_set_query(_SCHEMA, "id", candidates), 0)
        hits = self._searcher.search(Query.boolean_query([(Occur.Must, among), *clauses]), limit, False).hits
        return [
            Passage(*json.loads(self._searcher.doc(address)["passage"][0]))
            for score, address in hits
            if score >= _LEAST_SHARE * hits[0][0]
        ]

    def _best_with(self, word: str, limit: int) -> list[int]:
        """Only common words come here, and they are few, so each is looked up once."""
        if (word, limit) not in self._best_by_common_word:
            self._best_by_common_word[word, limit] = self._best(_having(word), limit)
        return self._best_by_common_word[word, limit]

    def _best(self, query: Query, limit: int) -> list[int]:
        addresses = [address for _, address in self._searcher.search(query, limit, False).hits]
        return [int(found or 0) for found in self._searcher.fast_field_values("id", addresses)]


def _weights(query: str) -> dict[str, float]:
    """The stems of the query's words, and how much each counts."""
    stemmer = _stemmer()

    def weighted(words: Iterable[str], weight: float) -> dict[str, float]:
        return dict.fromkeys(stemmer.analyze(" ".join(words)), weight)

    words, lesser = words_to_look_up(query)
    return weighted(lesser, _LESSER_WEIGHT) | weighted(words, 1)


def _having(word: str) -> Query:
    return Query.term_query(_SCHEMA, "words", word, "freq")


def _stemmer() -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.whitespace())
    for language in _STEMMED:
        builder = builder.filter(Filter.stemmer(language))
    return builder.build()
