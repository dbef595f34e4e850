"""Refuses in `stoker plan` the LoRA adapters that `stoker serve` would refuse."""

from stoker.contract.errors import RequestError, StartupError
from stoker.contract.files import user_path
from stoker.contract.lora import ADAPTER_WEIGHTS_FILE, read_lora_modules
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.lora.adapter import read_adapter, refusal
from stoker.lora.base import why_another_base
from stoker.models.resolve import download_folder
from stoker.weights.checkpoint import read_headers
from stoker.weights.hub import is_path
from stoker.worker.lora.fitting import Fit
from stoker.worker.lora.names import ModuleNames
from stoker.worker.model.rank_model import RankModel


def check_adapters(settings: Settings, files: ModelFiles, model: RankModel) -> None:
    """Checks the names and shapes of those in folders. A plan downloads no weights."""
    names = ModuleNames(model, settings.lora_rank)
    for name, path, _ in read_lora_modules(settings.lora_modules):
        folder = user_path(path)
        if not is_path(path) and not folder.exists():
            continue
        try:
            adapter = read_adapter(name, path, cache=None, token=settings.hf_token)
            if reason := why_another_base(adapter.base, files.config, download_folder(settings)):
                raise StartupError(reason)
            Fit(read_headers(folder, [ADAPTER_WEIGHTS_FILE]), adapter.config, names, settings)
        except RequestError as error:
            raise StartupError(str(error)) from None
        except StartupError as error:
            raise StartupError(str(refusal(name, str(error)))) from None
