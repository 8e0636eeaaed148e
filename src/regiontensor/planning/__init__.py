"""From blocks to the tasks of a plan. Nothing here reads a file or starts a thread."""
