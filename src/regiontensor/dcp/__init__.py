"""Loading through torch.distributed.checkpoint, and through its storage readers."""
