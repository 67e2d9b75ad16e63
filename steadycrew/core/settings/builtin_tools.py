"""Settings of the built-in tools."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field


class BuiltinSettings(BaseModel):
    """Where the built-in tools work, and their limits. Relative paths start at the crew's folder."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    root: str = Field(".", min_length=1, description="The folder of read_file, write_file and run_bash.")
    database: str | None = Field(None, min_length=1, description="The SQLite file that query_sql reads.")
    documents: str = Field("documents", min_length=1, description="The folder of search_documents.")
    max_file_bytes: int = Field(1_000_000, ge=1, description="The largest file to read or write.")
    max_rows: int = Field(200, ge=1, description="The most rows that a query returns.")
    max_document_bytes: int = Field(20_000_000, ge=1, description="The largest document to search.")
    max_passages: int = Field(5, ge=1, le=100, description="The most passages that a search returns.")
    max_output_bytes: int = Field(50_000, ge=1, description="The most output of a query, search or command.")
    index_wait_seconds: float = Field(
        20, gt=0, le=86_400, description="The longest that a search waits for documents to be read."
    )
    sql_timeout_seconds: float = Field(10, gt=0, description="The longest that a query may run.")
    bash_timeout_seconds: float = Field(30, gt=0, description="The longest that a command may run.")
