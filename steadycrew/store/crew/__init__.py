"""What Redis holds for a whole crew, shared by all of its turns and workers."""
