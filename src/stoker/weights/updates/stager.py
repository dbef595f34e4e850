"""The process that checks one update, and leaves its tensors in files that the workers can load.

It never touches the model, so an update that it refuses has changed nothing.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stoker.contract.errors import RequestError
from stoker.contract.model_files import CONFIG_FILE, TensorPlace, stamp_files
from stoker.contract.weight_updates import (
    AddCheckpoint,
    AddTensors,
    BeginUpdate,
    Catalog,
    CheckHeaders,
    EndUpdate,
    Outcome,
    TensorHeader,
    ToStager,
)
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.weights.index import shard_names
from stoker.weights.updates.experts import Experts
from stoker.weights.updates.names import TensorNames
from stoker.weights.updates.process import FrontConnection
from stoker.weights.updates.values import checked_blocks


class Stager:
    def __init__(self, catalog: Catalog, folder: Path, pulse: Callable[[], object]) -> None:
        self._catalog = catalog
        self._folder = folder
        self._pulse = pulse
        self._experts = Experts(catalog)
        self._names = TensorNames(catalog, self._experts)
        self._file_numbers = itertools.count()
        self._tensors: dict[str, TensorPlace] = {}  # by the names that `_names` gives
        self._whole_checkpoint: Path | None = None  # set if the update must have every tensor

    def check_headers(self, headers: list[TensorHeader]) -> None:
        for header in headers:
            self._names.find(header)

    def add(self, tensors: list[tuple[str, TensorPlace]], *, must_copy: bool = False) -> None:
        """A tensor that comes twice keeps its later value."""
        names = [self._names.find(TensorHeader(name, at.dtype, at.shape)) for name, at in tensors]
        for name, (given_name, place) in zip(names, tensors, strict=True):
            if name is None:
                continue
            if must_copy or place.dtype == "F64":
                self._tensors[name] = self._copy(given_name, place)
                continue
            for _ in checked_blocks(given_name, place, self._catalog.dtype):
                self._pulse()
            self._tensors[name] = place

    def add_checkpoint(self, folder: Path) -> None:
        """Copies the tensors, since the trainer may delete or overwrite its files at any time."""
        shards = shard_names(folder, mtp=True)
        dense_files = self._dense_files(folder, shards[0])
        files = [*shards, *dense_files.values()]
        stamps = stamp_files(folder, files)
        stored = read_headers(folder, shards)
        for prefix, file in dense_files.items():
            stored |= {prefix + name: each for name, each in read_headers(folder, [file]).items()}
        tensors = [
            (name, TensorPlace(str(each.path), each.offset, each.size, each.dtype, each.shape))
            for name, each in stored.items()
        ]
        self.add(tensors, must_copy=True)
        if not self._tensors:
            raise RequestError(f"{folder} has none of the model's tensors")
        if stamp_files(folder, files) != stamps:
            raise RequestError(f"the files in {folder} changed while they were read")
        if (folder / CONFIG_FILE).exists():
            self._whole_checkpoint = folder

    def end(self) -> dict[str, TensorPlace]:
        """Returns the update's tensors, under the names and in the layouts that the model loads."""
        tensors = self._tensors
        for alias, name in self._catalog.aliases.items():
            place = tensors.pop(alias, None)
            if place and not self._are_equal(place, tensors.setdefault(name, place)):
                raise RequestError(f"{name} and {alias} differ, and this model ties the two")
        for table, shards in self._names.table_shards.items():
            if whole := tensors.pop(table, None):
                offset = whole.offset
                for shard in shards:
                    header = TensorHeader(shard, whole.dtype, self._catalog.stored[shard].shape)
                    tensors[shard] = replace(header.alone_in(whole.file), offset=offset)
                    offset += header.size
        experts = {
            name: tensors.pop(name) for name in list(filter(self._experts.can_rearrange, tensors))
        }
        for name, place in self._experts.rearrange(experts, self._new_file):
            tensors[name] = place
            self._pulse()
        missing = self._catalog.used.keys() - tensors.keys() - set(self._catalog.optional)
        if missing and self._whole_checkpoint:
            raise RequestError(
                f"{self._whole_checkpoint} lacks {len(missing)} of the model's tensors, such as "
                f"{min(missing)}; only a folder without {CONFIG_FILE} may hold a part of a model"
            )
        return tensors

    def _dense_files(self, folder: Path, first_shard: str) -> dict[str, str]:
        """Only the folder's own files have been allowed, so these may not be links to elsewhere."""
        all_files = self._catalog.dense_files
        files = {prefix: name for prefix, name in all_files.items() if (folder / name).exists()}
        homes = folder.resolve(), (folder / first_shard).resolve().parent
        for name in files.values():
            if not any(map((folder / name).resolve().is_relative_to, homes)):
                raise RequestError(f"{folder / name} is a link that leaves its folder")
        return files

    def _copy(self, name: str, place: TensorPlace) -> TensorPlace:
        path = self._new_file()
        with path.open("wb") as file:
            for block in checked_blocks(name, place, self._catalog.dtype):
                file.write(block)
                self._pulse()
        dtype = "F32" if place.dtype == "F64" else place.dtype
        return TensorHeader(name, dtype, place.shape).alone_in(str(path))

    def _new_file(self) -> Path:
        return self._folder / f"staged-{next(self._file_numbers)}"

    @staticmethod
    def _are_equal(*places: TensorPlace) -> bool:
        first, second = (
            StoredTensor(Path(at.file), at.offset, at.size, at.dtype, at.shape) for at in places
        )
        return first == second or first.equals(second)


def main() -> None:
    front = FrontConnection()
    stager: Stager

    def handle(message: ToStager) -> Outcome | None:
        nonlocal stager
        match message:
            case BeginUpdate():
                stager = Stager(message.catalog, Path(message.folder), front.pulse)
            case CheckHeaders():
                stager.check_headers(message.headers)
            case AddTensors():
                stager.add(message.tensors)
            case AddCheckpoint():
                stager.add_checkpoint(Path(message.folder))
            case EndUpdate():
                return Outcome(tensors=stager.end())
        return None

    front.serve(ToStager, handle)


if __name__ == "__main__":
    main()
