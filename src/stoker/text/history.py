"""Recasts the turns of an agent's history that a template would refuse or leave out."""

import re
from hashlib import blake2b

from stoker.text.formats import ToolFormat
from stoker.text.probes import Abilities
from stoker.text.turns import Turn, turn_text


def adapt(turns: list[Turn], template: Abilities, calls: ToolFormat) -> list[Turn]:
    """No turn's form depends on what follows it, so an earlier prompt stays a prefix."""
    adapted: list[Turn] = []
    recast = False  # the last turn became a user's here, and a real one may not follow another
    for turn in turns:
        role, previous = turn["role"], adapted[-1]["role"] if adapted else None
        if calls.id_length:
            turn = _with_short_ids(turn, calls.id_length)
        if "tool_calls" in turn and not template.shows_calls:
            turn = _with_written_calls(turn, calls)
        stray = (role == "system" and previous and not template.shows_late_system) or (
            role == "tool" and not template.shows_results
        )
        # Joining a tool's result, and not opening a user's turn, keeps templates from dropping
        # the reasoning of the turns before, as they do at each new question.
        if (stray and previous != "assistant" and previous) or (recast and role == "user"):
            adapted[-1] = _joined(adapted[-1], turn)
        else:
            adapted.append({"role": "user", "content": turn["content"]} if stray else turn)
            recast = bool(stray)
    return adapted


def _joined(first: Turn, second: Turn) -> Turn:
    one, two = first["content"], second["content"]
    if isinstance(one, str) and isinstance(two, str):
        return first | {"content": f"{one}\n\n{two}"}
    one, two = ([each] if isinstance(each, str) else each for each in (one, two))
    if isinstance(two[0], str):
        two = ["\n\n" + two[0], *two[1:]]
    return first | {"content": one + two}


def _with_written_calls(turn: Turn, form: ToolFormat) -> Turn:
    functions = [call["function"] for call in turn["tool_calls"]]
    markup = form.write([(function["name"], function["arguments"]) for function in functions])
    rest = {name: value for name, value in turn.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn_text(turn), markup]))}


def _with_short_ids(turn: Turn, length: int) -> Turn:
    def short(name: object) -> str:
        if re.fullmatch(f"[A-Za-z0-9]{{{length}}}", text := str(name)):
            return text
        return blake2b(text.encode(errors="replace")).hexdigest()[:length]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [c | {"id": short(c.get("id"))} for c in turn["tool_calls"]]}
    return turn
