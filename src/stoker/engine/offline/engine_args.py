"""`EngineArgs`, which holds the arguments of `LLM` and can read them from a command line."""

import argparse
import dataclasses
import os
from typing import Any, Self, TypeVar

import msgspec

from stoker.args.flags import add_flag_groups
from stoker.contract.settings import Settings
from stoker.engine.offline.settings import ARGUMENT_NAMES, refuse_unknown_arguments

AnyParser = TypeVar("AnyParser", bound=argparse.ArgumentParser)


def _defaults() -> dict[str, Any]:
    """Returns a value for each field. The dicts and lists among them are new ones."""
    settings = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in msgspec.structs.fields(Settings)
    }
    return dict.fromkeys(ARGUMENT_NAMES) | settings | {"model": None, "disable_log_stats": False}


# The fields follow from `Settings`, so that a new flag needs no line here.
_Fields: Any = dataclasses.make_dataclass("_Fields", list(_defaults()), init=False, repr=False)


@dataclasses.dataclass(init=False, repr=False)
class EngineArgs(_Fields):  # type: ignore[misc]
    """A dataclass with a field for each argument of `LLM`. Values are checked at the start."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        refuse_unknown_arguments(settings, type(self).__name__)
        self.__dict__.update(_defaults(), **settings, model=model)

    @staticmethod
    def add_cli_args(parser: AnyParser) -> AnyParser:
        """Adds a flag for each field, as `stoker serve` spells it."""
        parser.add_argument("--model", help="a Hub id or a folder")
        add_flag_groups(_FieldsOnly(parser))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the flags of `add_cli_args`, and leaves a script's own alone."""
        return cls(**{name: value for name, value in vars(args).items() if name in ARGUMENT_NAMES})

    def __repr__(self) -> str:
        changed = [
            "hf_token=..." if name == "hf_token" else f"{name}={getattr(self, name)!r}"
            for name, default in _defaults().items()
            if getattr(self, name) != default
        ]
        return f"{type(self).__name__}({', '.join(changed)})"


class AsyncEngineArgs(EngineArgs):
    """The arguments of `AsyncLLM`, which are the same."""


class _FieldsOnly:
    """Stands in for a parser or a group, and passes on only the flags that set a field."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._defaults = _defaults()

    def add_argument_group(self, title: str) -> "_FieldsOnly":
        return _FieldsOnly(self._target.add_argument_group(title))

    def add_argument(self, *spellings: str, **options: Any) -> None:
        name = options.get("dest") or spellings[0].removeprefix("--").replace("-", "_")
        if name in self._defaults:
            self._target.add_argument(*spellings, default=self._defaults[name], **options)
