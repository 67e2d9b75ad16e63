"""Following many Redis streams at once, over a fixed number of connections."""
