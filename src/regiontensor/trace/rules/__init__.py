"""The rules that give each torch operation its blocks, by family."""
