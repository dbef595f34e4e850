"""The replies of the routes that update weights."""

from typing import Any

from msgspec import Struct


class WorldSize(Struct):
    world_size: int


class Acknowledgement(Struct):
    message: str


class WeightInfo(Struct):
    weight_version: str


class VersionSet(Struct):
    success: bool
    new_version: str


class RpcResults(Struct):
    results: list[None]


class ServerInfo(Struct):
    vllm_config: dict[str, Any] | str
    vllm_env: dict[str, Any]
    system_env: dict[str, Any]
