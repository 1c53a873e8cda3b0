"""Files that hold a model's large constants, so that the model files beside them need only refer to those."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from refkern.io.atomic import open_atomic
from refkern_kernels._arrays import Array

ALIGNMENT = 4096  # So that runtimes can map the weights.


@dataclass(frozen=True)
class WeightLocation:
    array: Array  # The reference keeps its id from being reused.
    path: Path
    offset: int
    length: int


@dataclass
class WeightFiles:
    """Each array is written once, however many models use it. A file is never changed, as a runtime may map it."""

    make_path: Callable[[], Path]
    min_bytes: int  # Smaller arrays stay in the model. Runtimes need shapes and the like while they load the graph.
    _locations: dict[int, WeightLocation] = field(default_factory=dict)

    @property
    def paths(self) -> set[Path]:
        return {location.path for location in self._locations.values()}

    def get_location(self, array: Array) -> WeightLocation | None:
        return self._locations.get(id(array))

    def add(self, arrays: Iterable[Array], encode: Callable[[Array], memoryview]) -> None:
        """Write those of the `arrays` that are large and not stored yet to one new file."""
        new = {id(x): x for x in arrays if x.nbytes >= self.min_bytes and not self.get_location(x)}
        if not new:
            return
        path, locations = self.make_path(), {}
        with open_atomic(path) as file:  # The arrays may be mapped from the file that this replaces.
            for key, array in new.items():
                file.write(bytes(-file.tell() % ALIGNMENT))
                locations[key] = WeightLocation(array, path, file.tell(), file.write(encode(array)))
        self._locations |= locations
