"""`python -m steadycrew`."""

from steadycrew.cli import main

main()
