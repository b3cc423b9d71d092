"""Where tasks run: this process, or Ray's hosts."""
