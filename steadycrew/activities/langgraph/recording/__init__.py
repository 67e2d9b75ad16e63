"""Recording the tool and model calls that users' code makes, so that it can run again."""
