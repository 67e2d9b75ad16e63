"""The console: pages rendered here, kept fresh by a few small scripts in `static`."""
