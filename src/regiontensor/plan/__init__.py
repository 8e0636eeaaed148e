"""From blocks to reads, and their execution. Nothing here knows the tensor class."""
