"""`get_tokenizer`, which gives scripts a tokenizer with transformers' interface."""

import contextlib
import os
from pathlib import Path
from typing import Any, Protocol

from stoker.contract.settings import read_hf_token
from stoker.contract.vllm.flags import check_vllm_flags
from stoker.models.resolve import find_tokenizer_path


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
    """Returns the tokenizer of a Hub id, a folder or a GGUF. `options` go to transformers.

    `trust_remote_code` changes nothing, since a checkpoint's code is never run.
    """
    if tokenizer_mode != "auto":
        check_vllm_flags({"tokenizer_mode": tokenizer_mode})
    name = os.fspath(tokenizer_name)
    path = find_tokenizer_path(name, revision, download_dir, read_hf_token(token))
    return open_tokenizer(path, name, **options)


def open_tokenizer(path: Path, name: str, **options: Any) -> TokenizerLike:
    """Returns transformers' own tokenizer if that is installed and can read the files."""
    options.setdefault("truncation_side", "left")  # as in vLLM
    tokenizer: TokenizerLike | None = None
    # It raises ValueError or OSError for a tokenizer that comes with code, such as Kimi's.
    with contextlib.suppress(ImportError, ValueError, OSError):
        tokenizer = _open_with_transformers(path, options)
    if tokenizer is None:
        from stoker.engine.offline.light_tokenizer import LightTokenizer

        tokenizer = LightTokenizer(path, **options)
    tokenizer.name_or_path = name
    return tokenizer


def _open_with_transformers(path: Path, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not path.is_file():
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False, **options)
    from stoker.tokenizer.files import load_tokenizer

    backend, config, _ = load_tokenizer(path)
    templates = config["chat_template"] or {}
    chat_template = templates if len(templates) > 1 else templates.get("default")
    stated = config | {"chat_template": chat_template} | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, **stated)
