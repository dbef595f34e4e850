"""The routes that load and unload LoRA adapters while the server runs."""

import asyncio
import logging
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stoker.api.control.folders import allowed_folder
from stoker.api.web.http import convert, read_fields
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError, short_repr
from stoker.contract.files import user_path
from stoker.contract.lora import why_bad_name
from stoker.engine.adapters import AllowedFolder
from stoker.models.resolve import download_folder
from stoker.weights.hub import cache_folder, is_path

log = logging.getLogger("stoker")


class LoadAdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapterRequest(msgspec.Struct):
    lora_name: str
    lora_int_id: int | None = None


class SageMakerAdapter(msgspec.Struct):
    name: str
    src: str
    load_inplace: bool = False


async def load_adapter(service: Service, request: Request) -> Response:
    return await _load(service, convert(await read_fields(request), LoadAdapterRequest))


async def unload_adapter(service: Service, request: Request) -> Response:
    return _unload(service, convert(await read_fields(request), UnloadAdapterRequest).lora_name)


async def load_for_sagemaker(service: Service, request: Request) -> Response:
    body = convert(await read_fields(request), SageMakerAdapter)
    return await _load(service, LoadAdapterRequest(body.name, body.src, body.load_inplace))


async def unload_for_sagemaker(service: Service, request: Request) -> Response:
    return _unload(service, request.path_params["adapter_name"])


async def _load(service: Service, body: LoadAdapterRequest) -> Response:
    """The name means the new adapter only once every replica has accepted that."""
    _check_request(service, body)
    allowed = await asyncio.to_thread(_allowed_source, service, body.lora_path)
    adapter = await service.engine.adapters.load(body.lora_name, body.lora_path, allowed)
    _check_request(service, body)  # Another request may have taken the name meanwhile.
    service.engine.adapters.by_name[body.lora_name] = adapter
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


def _unload(service: Service, name: str) -> Response:
    """Requests that have the adapter already go on with it."""
    if not name:
        raise RequestError("lora_name must not be empty.", "lora_name")
    if service.engine.adapters.by_name.pop(name, None) is None:
        message = f"The LoRA adapter {short_repr(name, 200)} cannot be found."
        raise RequestError(message, "lora_name", status=404)
    log.info("Unloaded the LoRA adapter %s", short_repr(name, 200))
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _check_request(service: Service, body: LoadAdapterRequest) -> None:
    name = body.lora_name
    if not name or not body.lora_path:
        raise RequestError("Both lora_name and lora_path must be provided.", "lora_name")
    if reason := why_bad_name(name, service.model_names):
        raise RequestError(f"The LoRA adapter {short_repr(name, 200)} {reason}.", "lora_name")
    if name in service.engine.adapters.by_name and not body.load_inplace:
        raise RequestError(
            f"The LoRA adapter {short_repr(name, 200)} has already been loaded. To replace it, "
            "set load_inplace.",
            "lora_name",
        )


def _allowed_source(service: Service, path: str) -> AllowedFolder:
    """A Hub id is downloaded into the Hub's cache and read from there, so that must be allowed."""
    options = service.options
    roots = [Path(root) for root in options.allowed_control_folders]
    try:
        return AllowedFolder(allowed_folder(options, path, "lora_path"), roots)
    except RequestError as refusal:
        if is_path(path) or refusal.status not in (403, 404):
            raise
        cache = cache_folder(download_folder(service.engine.settings)).resolve()
        if not any(map(cache.is_relative_to, roots)):
            raise RequestError(
                f"{refusal} To load from the Hub, allow its cache or --download-dir.",
                "lora_path",
                refusal.status,
            ) from None
        if user_path(path).exists():  # The name would be taken for that folder.
            raise
    return AllowedFolder(None, roots)
