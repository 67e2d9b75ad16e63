"""The sections of a crew file that go into its plan as they are written."""
