"""Catching LangChain's tool and model calls."""


def install() -> None:
    from steadycrew.activities.langgraph.interception import models

    models.install()
