"""Memory that a thread reuses, since its first touch costs more than a copy."""

import torch

from regiontensor.plan.destinations import writable_bytes
from regiontensor.storage.system import advise_huge_pages


class Buffer:
    def __init__(self, size: int, pinned: bool = False) -> None:
        self.size, self.pinned = -(-size // 64) * 64, pinned
        self.tensor = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.bytes = writable_bytes(self.tensor)
        self._views: dict[torch.dtype, torch.Tensor] = {}
        advise_huge_pages(self.tensor.data_ptr(), self.size)

    def view(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._views:
            self._views[dtype] = self.tensor.view(dtype)
        return self._views[dtype]
