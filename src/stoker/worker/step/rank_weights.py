"""Frees a started replica's weights and loads them again, for sleep and for weight updates.

A packed matrix's size depends on its values, so new weights cannot be written over the old ones.
All are freed and then loaded as at a start, which needs no memory for a second copy. The captures
hold the old addresses, so they go too, and the next step records them again.
"""

import gc
from collections.abc import Callable, Sequence

from stoker.contract.errors import StartupError
from stoker.contract.messages import Message
from stoker.contract.model_files import ModelFiles
from stoker.parallel.control import ControlChannel
from stoker.worker.faults import is_out_of_memory
from stoker.worker.model.checkpoint import updated_checkpoint
from stoker.worker.model.rank_model import OnLoaded, RankModel
from stoker.worker.step.executor import Executor

NO_ROOM = "there is not enough free memory, which another process may still hold"
TOO_LARGE = "this model runs only by mapping the weight cache, and updated weights would not fit"


class DropWeights(Message):
    pass


class LoadWeights(Message):
    pass


class CheckFiles(Message):
    files: ModelFiles


class UseFiles(Message):
    files: ModelFiles


class RankWeights:
    """Every rank has one. Rank 0 calls the public methods, with no step in flight.

    Each of those runs on all ranks, and returns when all have finished.
    """

    def __init__(
        self,
        models: Sequence[RankModel],
        files: ModelFiles,
        executor: Executor,
        control: ControlChannel,
        *,
        on_loaded: OnLoaded,
        on_changed: Callable[[], object],
    ) -> None:
        """The target model comes first. `on_changed` is called once an update has been loaded."""
        self.are_loaded = True
        self.files = files
        self._models = models
        self._executor = executor
        self._ops = executor.runner.ops
        self._control = control
        self._on_loaded = on_loaded
        self._on_changed = on_changed
        self._has_changed = False
        executor.register(DropWeights, lambda command: self._drop())
        executor.register(LoadWeights, lambda command: self._try_to_load())
        executor.register(CheckFiles, lambda command: self._check(command.files))
        executor.register(UseFiles, lambda command: self._use(command.files))

    def drop(self) -> None:
        self._executor.execute(DropWeights())

    def load(self) -> str | None:
        """Loads the current weights if they are dropped. Returns why they stay so, if they do."""
        return None if self.are_loaded else self._executor.execute(LoadWeights())

    def check(self, files: ModelFiles) -> None:
        """Raises `StartupError` unless every rank can read these weights. It changes nothing."""
        if fault := self._executor.execute(CheckFiles(files)):
            raise StartupError(fault)

    def replace(self, files: ModelFiles) -> None:
        """Makes an update's weights the current ones. They are loaded only if the old ones were."""
        self._executor.execute(UseFiles(files))

    def _drop(self) -> None:
        self._ops.release_captures()
        for model in self._models:
            model.drop_weights()
        gc.collect()
        self._ops.unloaded()
        self.are_loaded = False
        self._control.gather()

    def _try_to_load(self) -> str | None:
        """If any rank fails, all drop what they have loaded."""
        fault = None
        try:
            self.files.check_unchanged()
            self._load()
        except StartupError as error:
            fault = str(error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fault = NO_ROOM
        if fault := first_fault(self._control, fault):
            self._drop()
        return fault

    def _load(self) -> None:
        for model in self._models:
            model.load_weights(self._ops, self._on_loaded)
        self.files.check_unchanged()  # A file may have been replaced while the others were read.
        self.are_loaded = True
        if self._has_changed:
            self._has_changed = False
            self._on_changed()

    def _check(self, files: ModelFiles) -> str | None:
        fault = TOO_LARGE if self._models[0].store.must_map else None
        try:
            files.check_unchanged()
        except StartupError as error:
            fault = str(error)
        return first_fault(self._control, fault)

    def _use(self, files: ModelFiles) -> None:
        target = self._models[0]
        # An MTP layer has the same store, and a draft model keeps its own.
        target.store.source = updated_checkpoint(target.config, files).source
        self.files = files
        self._has_changed = True
        if page_cache := self._ops.page_cache:
            page_cache.may_drop(files.folder, files.stamps)
        if self.are_loaded:
            self._drop()
            self._load()  # An error leaves half a model, so it ends the worker.
            self._control.gather()


def first_fault(control: ControlChannel, own: str | None) -> str | None:
    """Every rank calls this, and gets the fault of the lowest rank that has one."""
    return next(filter(None, control.gather(own)), None)
