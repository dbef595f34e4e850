"""Reads `--weight-transfer-config`, and the fields in which a trainer describes its broadcasts.

The names are vLLM's.
"""

from typing import Annotated, Any, Literal

import msgspec

from stoker.contract.errors import StartupError, short_repr

BACKENDS = ("nccl", "gloo")
DEFAULT_BUFFER_BYTES = 1 << 30
NCCL_ID_BYTES = 128

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
BufferBytes = Annotated[int, msgspec.Meta(ge=16, lt=2**40)]


class WeightTransferConfig(msgspec.Struct, forbid_unknown_fields=True):
    """How weight updates reach the server."""

    backend: str = "nccl"  # A server without a GPU uses Gloo, whichever this names.
    # The seconds for which a trainer may be silent, before its update is given up.
    timeout: Annotated[float, msgspec.Meta(gt=0, le=10**6)] = 120
    staging_dir: str | None = None  # where updated weights are kept; None: the temporary folder
    # The layout that `packed` in `init_info` stands for. vLLM changed it in 0.35, and a trainer
    # sends nothing that tells the two apart.
    packing: Literal["aligned", "whole"] = "aligned"


def read_weight_transfer(given: dict[str, Any]) -> WeightTransferConfig:
    try:
        config = msgspec.convert(given, WeightTransferConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"--weight-transfer-config is invalid: {error}") from None
    config.backend = config.backend.lower()
    if config.backend not in BACKENDS:
        raise StartupError(
            f"--weight-transfer-config: the backend must be {' or '.join(BACKENDS)}, "
            f"not {short_repr(config.backend)}"
        )
    return config


class InitInfo(msgspec.Struct, kw_only=True):
    """Where the trainer's process group meets."""

    master_address: Annotated[str, msgspec.Meta(min_length=1, max_length=255)] | None = None
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: str | None = None  # in the place of the address and the port
    rank_offset: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] = 1
    world_size: Count
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES


class UpdateInfo(msgspec.Struct, kw_only=True):
    """The tensors that the trainer is about to broadcast. With none, they are the last ones."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[Annotated[list[Count], msgspec.Meta(max_length=8)]] = []
    src: Count = 0
    # Trainers that were written for vLLM before 0.28 put these two here.
    packed: bool | None = None
    packed_buffer_size_bytes: BufferBytes | None = None
    is_checkpoint_format: bool = True
