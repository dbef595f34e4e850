"""`get_tokenizer`, which gives scripts a tokenizer with transformers' interface."""

import contextlib
import os
from pathlib import Path
from typing import Any, Protocol

from stoker.contract.settings import read_hf_token
from stoker.contract.vllm.flags import check_vllm_flags
from stoker.models.resolve import find_tokenizer_folder


class TokenizerLike(Protocol):
    """The most used part of the interface. A type checker lets any other attribute pass."""

    name_or_path: str

    def __call__(self, text: Any, text_pair: Any = None, **options: Any) -> Any: ...
    def __len__(self) -> int: ...
    def __getattr__(self, name: str) -> Any: ...
    def encode(self, text: str, text_pair: str | None = None, **options: Any) -> list[int]: ...
    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> TokenizerLike:
    """Returns the tokenizer of a Hub id or a folder. `options` go to transformers.

    `trust_remote_code` changes nothing, since a checkpoint's code is never run.
    """
    if tokenizer_mode != "auto":
        check_vllm_flags({"tokenizer_mode": tokenizer_mode})
    name = os.fspath(tokenizer_name)
    folder = find_tokenizer_folder(name, revision, download_dir, read_hf_token(token))
    return open_tokenizer(folder, name, **options)


def open_tokenizer(folder: Path, name: str, **options: Any) -> TokenizerLike:
    """Returns transformers' own tokenizer if that is installed and can read the files."""
    options.setdefault("truncation_side", "left")  # as in vLLM
    tokenizer: TokenizerLike | None = None
    # It raises ValueError or OSError for a tokenizer that comes with code, such as Kimi's.
    with contextlib.suppress(ImportError, ValueError, OSError):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if tokenizer is None:
        from stoker.engine.offline.light_tokenizer import LightTokenizer

        tokenizer = LightTokenizer(folder, **options)
    tokenizer.name_or_path = name
    return tokenizer
