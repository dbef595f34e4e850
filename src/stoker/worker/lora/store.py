"""What every rank does with adapters: it holds their files, and writes one into a slot."""

from typing import IO

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.messages import AdapterPart, AddAdapter, CheckAdapter, Message
from stoker.contract.settings import Settings
from stoker.models.pooling.head import PoolingHead
from stoker.ops.backend import Backend
from stoker.system.limits import allow_many_files
from stoker.system.scratch import scratch_file
from stoker.worker.lora.base_files import BaseFiles
from stoker.worker.lora.checks import check_copy, check_depth, check_values
from stoker.worker.lora.files import AdapterFile
from stoker.worker.lora.fitting import Fit
from stoker.worker.lora.heads import replaced_layers
from stoker.worker.lora.names import ModuleNames
from stoker.worker.model.adapter_slots import Norms, write_slot
from stoker.worker.model.rank_model import RankModel


class FillSlot(Message):
    slot: int
    digest: bytes


class AdapterStore:
    def __init__(self, ops: Backend, model: RankModel, settings: Settings) -> None:
        allow_many_files()  # Each adapter that is held takes a descriptor.
        self._ops = ops
        self._model = model
        self._settings = settings
        self._names = ModuleNames(model, settings.lora_rank)
        self._base_files = BaseFiles(model.store)
        self._files: dict[bytes, AdapterFile] = {}  # by digest
        self._fits: dict[bytes, Fit] = {}
        self._norms: dict[bytes, Norms] = {}  # of the adapters that have had a slot
        self._digests: dict[int, bytes] = {}  # by slot
        self._arriving: IO[bytes] | None = None

    def receive_part(self, part: AdapterPart) -> None:
        self._arriving = self._arriving or scratch_file()
        self._arriving.write(part.data)
        self._ops.pulse()

    def add(self, message: AddAdapter) -> None:
        assert self._arriving
        self._arriving.flush()
        self._files[message.digest] = AdapterFile(self._arriving, message.config)
        self._arriving = None
        for digest in message.evicted:
            self._fits.pop(digest, None)
            self._norms.pop(digest, None)
            self._files.pop(digest).close()

    def check(self, call: CheckAdapter) -> list[str]:
        """Raises `StartupError` unless the adapter can be served. Returns the warnings."""
        file = self._files.get(call.digest)
        if file is None:
            raise StartupError("the worker no longer holds it")
        fit = self._fit(call.digest)
        if fit.whole_tensors or fit.changes_head or file.config.use_dora:
            self._base_files.check()
        if call.other_base:
            check_depth(fit, file.config, self._names, call.other_base)
        check_values(fit, file.reader(), self._ops.pulse)
        replaced_layers(fit, file.reader(), self._model.store.source)  # It may refuse a layer.
        warnings = [
            f"holds all of {short_repr(whole.module, 200)}, which is taken to be the model's own"
            for whole in fit.whole_tensors
            if not check_copy(whole, self._names, self._model.store.source, self._ops.pulse)
        ]
        if fit.left_out:
            warnings.append(
                f"is not applied to {len(fit.left_out)} modules that --lora-target-modules leaves "
                f"out, such as {short_repr(fit.left_out[0], 200)}"
            )
        if call.other_base:
            warnings.append(f"fits this model, but was made for {short_repr(call.other_base, 200)}")
        return warnings

    def check_can_fill(self, digest: bytes) -> None:
        """Rank 0 asks this first, since an error in `fill` would end a worker."""
        needs_norms = self._files[digest].config.use_dora and digest not in self._norms
        if needs_norms or self._fit(digest).changes_head:
            self._base_files.check()

    def weights_changed(self) -> None:
        self._norms.clear()
        self._base_files.remember()

    def fill(self, command: FillSlot) -> None:
        reader = self._files[command.digest].reader()
        fit = self._fit(command.digest)
        weights = {name: module.read(reader) for name, module in fit.modules.items()}
        norms = self._norms.setdefault(command.digest, {})
        write_slot(self._ops, self._model, command.slot, weights, norms)
        self._digests[command.slot] = command.digest
        head = self._model.head
        if isinstance(head, PoolingHead) and self._model.sharding.rank == 0:
            for digest in head.replaced.keys() - self._digests.values():
                del head.replaced[digest]
            if layers := replaced_layers(fit, reader, self._model.store.source):
                head.replaced[command.digest] = layers

    def _fit(self, digest: bytes) -> Fit:
        if digest not in self._fits:
            file = self._files[digest]
            self._fits[digest] = Fit(file.read_header(), file.config, self._names, self._settings)
        return self._fits[digest]
