"""What reading the headers of a file, or of a whole checkpoint, gives."""

from collections.abc import Iterable
from typing import NamedTuple

from regiontensor.regions.sources import Source


class Pickled(NamedTuple):
    """What `torch.load` would restore of a tensor besides its values."""

    identity: object
    """The same for names that hold one object."""

    is_parameter: bool
    requires_grad: bool


class Checkpoint(dict[str, Source]):
    """The source of each tensor by name, in the order of their data."""

    def __init__(self, sources: Iterable[tuple[str, Source]] = ()) -> None:
        super().__init__(sources)
        self.metadata: dict[str, str] = {}
        self.pickled: dict[str, Pickled] = {}
        self.objects: list[str] = []
        """The names of the stored values that are not tensors."""
        self.versions: dict[str, object] = {}
        """What `state_dict()` noted of each module, by its path."""
        self.files: list[str] = []
        """Their names within the directory. Readers start from the first."""
        self.is_lone_file = False
        """Whether it was opened by the path of a weight file, which may be called anything."""
        self.rank_count = 0
        """How many ranks wrote it, if its files do not record the whole shapes."""

    def adopt(self, file: str, part: "Checkpoint") -> None:
        """Take all but the tensors of one of the checkpoint's files."""
        self.files.append(file)
        self.objects += part.objects
        self.versions |= part.versions
        self.pickled.update({name: entry for name, entry in part.pickled.items() if self.get(name) is part[name]})
        for key, text in part.metadata.items():
            if self.metadata.setdefault(key, text) != text and key != "format":
                self.metadata[f"{file}:{key}"] = text
