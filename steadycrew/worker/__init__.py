"""Worker assembly, lifecycle and the local servers."""
