"""`stoker cache`: lists the entries of the weight cache, and removes them."""

import argparse
import json
import time
from typing import Any

from stoker.args.parser import Parser, amount
from stoker.cli.terminal import strip_control_characters, table
from stoker.contract.errors import StartupError, short_repr, size_text
from stoker.weights.cache.folder import CacheFolder, Entry

SECONDS_PER_DAY = 24 * 3600


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker cache [list | prune [NAME ...]] [options]"
    parser.description = (
        "List or remove the packed weights that `stoker serve` keeps for its later starts.\n"
        "With no NAME and no limit, prune removes every entry that no server is using."
    )
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "prune"), help="(default: list)")
    add("names", nargs="*", metavar="NAME", help="only this model's entries, or this entry")
    add(
        "--weight-cache-dir",
        metavar="FOLDER",
        help="the cache's folder (default: ~/.cache/stoker/weights)",
    )
    add("--older-than", type=float, metavar="DAYS", help="only those unused for so long")
    add("--max-size", type=amount, metavar="BYTES", help="prune the oldest, down to such as 20GiB")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    if args.older_than is not None and not args.older_than >= 0:
        raise StartupError(f"--older-than must be 0 or more days, not {args.older_than}")
    if args.max_size is not None and (args.action != "prune" or args.max_size < 0):
        raise StartupError("--max-size takes a size of 0 or more, and only prune has it")
    folder = CacheFolder(args.weight_cache_dir)
    facts = {entry: _facts(entry) for entry in folder.entries()}
    chosen = _choose(facts, args.names, args.older_than)
    if args.action == "prune":
        if chosen and not any(entry.is_writable for entry in chosen):
            raise StartupError(f"this user may not remove the entries in {folder.path}")
        chosen = folder.evict(chosen, args.max_size or 0)
    shown = [facts[entry] for entry in reversed(chosen)]
    held_bytes = sum(entry.size for entry in folder.entries())
    if args.json:
        totals = {"folder": str(folder.path), "bytes": held_bytes, "limit_bytes": folder.limit()}
        key = "removed" if args.action == "prune" else "entries"
        print(json.dumps(totals | {key: shown}, indent=2))
        return 0
    if shown:
        print(_table(shown), end="\n\n")
    if args.action == "prune":
        num_in_use = sum(each["state"] in ("in use", "being written") for each in facts.values())
        kept = f", and left {num_in_use} in use" if num_in_use else ""
        print(f"Removed {size_text(sum(entry.size for entry in chosen))}{kept}.")
    print(f"{folder.path} holds {size_text(held_bytes)}, of at most {size_text(folder.limit())}.")
    return 0


def _facts(entry: Entry) -> dict[str, Any]:
    summary = entry.summary()
    if not entry.is_finished:
        state = "being written" if entry.is_in_use() else "unfinished"
    else:
        state = "in use" if entry.is_in_use() else "ready" if summary else "unreadable"
    return {
        "entry": entry.path.stem,
        "model": summary and summary.model,
        "weights": summary and summary.description,
        "release": summary and summary.release,
        "bytes": entry.size,
        "last_used": entry.used_at,
        "state": state,
    }


def _choose(
    facts: dict[Entry, dict[str, Any]], names: list[str], older_than: float | None
) -> list[Entry]:
    def is_named(entry: Entry, name: str) -> bool:
        stem = entry.path.stem
        names = [stem, _short_name(stem), str(entry.path)]  # The log has the path.
        if model := facts[entry]["model"]:
            names.append(model.rstrip("/"))
        return name.rstrip("/") in names

    for name in names:
        if not any(is_named(entry, name) for entry in facts):
            raise StartupError(f"the weight cache has no model or entry {short_repr(name, 200)}")
    return [
        entry
        for entry in facts
        if not names or any(is_named(entry, name) for name in names)
        if older_than is None or time.time() - entry.used_at >= older_than * SECONDS_PER_DAY
    ]


def _short_name(name: str) -> str:
    """It draws on both halves, since entries of two releases or two ranks share one of them."""
    return name[:6] + name[-6:]


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["entry", "model", "weights", "release", "last used", "state", "size"]]
    for each in entries:
        texts = (each[name] or "-" for name in ("model", "weights", "release"))
        rows.append(
            [
                _short_name(each["entry"]),
                *(" ".join(strip_control_characters(text).split()) for text in texts),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(each["last_used"])),
                each["state"],
                size_text(each["bytes"]),
            ]
        )
    return table(rows, "<<<<<<")
