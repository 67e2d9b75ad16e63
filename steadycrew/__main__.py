"""`python -m steadycrew`."""

from steadycrew.client.cli import main

main()
