"""Adapts the turns of a conversation that a chat template would refuse or leave out.

An adapted turn depends only on its neighbours. So an earlier prompt stays a prefix of the next one,
up to its last turn, and the prefix cache still works.
"""

import re
from collections.abc import Iterator
from hashlib import blake2b

from stoker.text.chat.probes import Support, TemplateProbes
from stoker.text.chat.turns import REASONING_FIELDS, Turn, turn_kind, turn_text
from stoker.text.format_types import ToolFormat, fill_call_layout
from stoker.text.json_text import parse_arguments

_SHORT_ID_LENGTH = 9
_INSTRUCTION_ROLES = ("system", "developer")


def candidate_histories(
    turns: list[Turn], probes: TemplateProbes, tool_format: ToolFormat
) -> Iterator[list[Turn]]:
    """Yields versions of a conversation to try, from the most faithful to the most widely accepted.

    The first changes only what the template would silently drop, so it is otherwise what
    transformers would be given. The second also changes what the template is known to refuse. In
    the last, the user and the assistant simply alternate.
    """
    if tool_format.id_length:
        turns = [_shorten_call_ids(turn, tool_format.id_length) for turn in turns]
    if tool_format.id_layout:
        turns = _rename_call_ids(turns, tool_format.id_layout)
    yield _adapt_turn_kinds(turns, probes, tool_format, unsupported={Support.DROPPED})
    yield _adapt_all_refusals(turns, probes, tool_format)
    keep_system = probes.role_support("system") is Support.SHOWN
    yield _reduce_to_alternation(turns, tool_format, keep_system=keep_system)


def _adapt_turn_kinds(
    turns: list[Turn], probes: TemplateProbes, tool_format: ToolFormat, *, unsupported: set[Support]
) -> list[Turn]:
    """Adapts each kind of turn for which the template's support is among `unsupported`."""
    turns = [
        _replace_unknown_role(turn, probes, unsupported, is_first=index == 0)
        for index, turn in enumerate(turns)
    ]
    if any("tool_calls" in turn for turn in turns):
        if probes.call_support in unsupported:
            turns = [_write_calls_as_text(turn, tool_format) for turn in turns]
        else:
            if probes.puts_text_after_results:
                turns = _move_latest_texts_to_reasoning(turns)
            if probes.parallel_call_support in unsupported:
                turns = _split_parallel_calls(turns)
            if probes.call_with_text_support in unsupported:
                turns = [part for turn in turns for part in _split_text_from_calls(turn)]
            first = next(turn for turn in turns if turn["role"] not in _INSTRUCTION_ROLES)
            if "tool_calls" in first and probes.leading_call_support in unsupported:
                turns = _ensure_user_first(turns, filler="")

    def is_unsupported(index: int, role: str) -> bool:
        if role == "system":
            return index > 0 and probes.late_role_support(role) in unsupported
        return role == "tool" and probes.role_support(role) in unsupported

    to_fold = {index for index, turn in enumerate(turns) if is_unsupported(index, turn["role"])}
    return _fold_turns(turns, to_fold)


def _adapt_all_refusals(
    turns: list[Turn], probes: TemplateProbes, tool_format: ToolFormat
) -> list[Turn]:
    """Adapts what the template drops, and every kind and order of turns that it refuses."""
    if not probes.accepts_any_call_id:
        turns = [_shorten_call_ids(turn, _SHORT_ID_LENGTH) for turn in turns]
    if not probes.accepts_reasoning_with_text_and_call:
        turns = list(map(_move_reasoning_to_text, turns))
    if not probes.accepts_nameless_results:
        turns = _name_results(turns)
    if not probes.accepts_empty_assistant_turns:
        turns = [turn for turn in turns if turn_kind(turn) != "assistant" or turn["content"]]
    unsupported = {Support.DROPPED, Support.REFUSED}
    turns = _adapt_turn_kinds(turns, probes, tool_format, unsupported=unsupported)
    if turns and turns[0]["role"] == "system" and probes.role_support("system") is Support.REFUSED:
        turns = _fold_turns(turns, {0})
    if not probes.accepts_unpaired_calls:
        turns = _unpaired_calls_to_text(turns, tool_format)
    pairs = set()
    if not probes.accepts_repeated_roles:
        pairs |= {("user", "user"), ("assistant", "assistant")}
    if not probes.accepts_call_after_assistant:
        pairs.add(("assistant", "calling"))
    if not probes.accepts_user_after_result:
        pairs.add(("tool", "user"))
    turns = _merge_neighbours(turns, pairs)
    if probes.accepts_no_user_turn:
        return turns
    return _ensure_user_first(turns, filler="")


def _reduce_to_alternation(
    turns: list[Turn], tool_format: ToolFormat, *, keep_system: bool
) -> list[Turn]:
    """Leaves only user and assistant turns, and with `keep_system` a system turn before them."""
    reduced: list[Turn] = []
    for turn in turns:
        role = turn["role"]
        is_at_top = not reduced or reduced[-1]["role"] == "system"
        if role in _INSTRUCTION_ROLES and keep_system and is_at_top:
            role = "system"
        elif role in (*_INSTRUCTION_ROLES, "tool", "function"):
            role = "user"
        if content := _write_calls_as_text(turn, tool_format)["content"]:
            reduced.append({"role": role, "content": content})
    pairs = {(role, role) for role in ("system", "user", "assistant")}
    return _ensure_user_first(_merge_neighbours(reduced, pairs), filler="...")


def _replace_unknown_role(
    turn: Turn, probes: TemplateProbes, unsupported: set[Support], *, is_first: bool
) -> Turn:
    """Turns "developer" into "system" and "function" into "tool", where the template needs it.

    Some templates know a developer turn only at the top, and few know a function turn.
    """
    if turn["role"] == "developer":
        if is_first:
            support = probes.role_support("developer")
            is_unknown = support in unsupported and support is not probes.role_support("system")
        else:
            is_unknown = probes.late_role_support("developer") in unsupported
        return turn | {"role": "system"} if is_unknown else turn
    if turn["role"] == "function" and probes.role_support("function") in unsupported:
        return turn | {"role": "tool"}
    return turn


def _fold_turns(turns: list[Turn], indexes: set[int]) -> list[Turn]:
    """Merges each turn at these indexes into the one before it, or else makes it a user turn.

    Templates drop earlier reasoning at each new user turn. To merge into a tool's result, and not
    to open a user turn, keeps that reasoning.
    """
    groups: list[list[Turn]] = []
    last_became_user = False  # a real user turn that follows such a turn is merged into it
    for index, turn in enumerate(turns):
        role = turn["role"]
        previous_role = groups[-1][0]["role"] if groups else None
        if index not in indexes:
            if last_became_user and role == "user":
                groups[-1].append(turn)
            else:
                groups.append([turn])
                last_became_user = False
        elif role == "system" and previous_role and not turn["content"]:
            continue
        elif previous_role in ("user", "tool") or (
            role == "system" and previous_role in _INSTRUCTION_ROLES
        ):
            groups[-1].append(turn)
        else:
            groups.append([{"role": "user", "content": turn["content"]}])
            last_became_user = True
    return list(map(_merge, groups))


def _merge_neighbours(turns: list[Turn], pairs: set[tuple[str, str]]) -> list[Turn]:
    """Merges each turn into the one before it, if their two `turn_kind`s are among `pairs`."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if groups and (turn_kind(groups[-1][0]), turn_kind(turn)) in pairs:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return list(map(_merge, groups))


def _merge(turns: list[Turn]) -> Turn:
    """Returns one turn in the first one's role, with a blank line between the contents."""
    if len(turns) == 1:
        return turns[0]
    contents = [turn["content"] for turn in turns if turn["content"]]
    merged = dict(turns[0])
    if all(isinstance(content, str) for content in contents):
        merged["content"] = "\n\n".join(contents)
    else:
        parts: list[object] = []
        for content in contents:
            first, *rest = [content] if isinstance(content, str) else content
            if parts and isinstance(first, str):
                first = "\n\n" + first
            parts += [first, *rest]
        merged["content"] = parts
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _ensure_user_first(turns: list[Turn], *, filler: str) -> list[Turn]:
    """Inserts a user turn that says `filler` after the instructions, unless one is there."""
    start = 0
    while start < len(turns) and turns[start]["role"] in _INSTRUCTION_ROLES:
        start += 1
    if start < len(turns) and turns[start]["role"] == "user":
        # Some templates do not count a user turn that holds only a tool's result.
        text = turn_text(turns[start]).strip()
        if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
            return turns
    return [*turns[:start], {"role": "user", "content": filler}, *turns[start:]]


def _unpaired_calls_to_text(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Turns calls that no result follows into text, and likewise results that follow no call."""
    adapted = []
    orphan_results = set()
    expects_results = False
    for index, turn in enumerate(turns):
        if index + 1 < len(turns) and turns[index + 1]["role"] != "tool":
            turn = _write_calls_as_text(turn, tool_format)
        adapted.append(turn)
        if turn["role"] != "tool":
            expects_results = "tool_calls" in turn
        elif not expects_results:
            orphan_results.add(index)
    return _fold_turns(adapted, orphan_results)


def _split_parallel_calls(turns: list[Turn]) -> list[Turn]:
    """Puts each call before its own result, as if the model had made them one at a time."""
    adapted: list[Turn] = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.get("tool_calls", ())) < 2:
            adapted.append(turn)
            continue
        first_result = index
        while index < len(turns) and turns[index]["role"] == "tool":
            index += 1
        adapted += _interleave(turn, turns[first_result:index])
    return adapted


def _interleave(calling: Turn, results: list[Turn]) -> list[Turn]:
    """Returns one turn for each call, followed by its results. The first keeps the turn's text."""
    calls = calling["tool_calls"]
    exchanges = [[calling | {"tool_calls": calls[:1]}]]
    exchanges += [[_calls_only_turn([call])] for call in calls[1:]]
    by_id = {str(call.get("id")): exchange for call, exchange in zip(calls, exchanges, strict=True)}
    if len(by_id) < len(calls):  # the ids are not unique, so the results go by their order
        by_id = {}
    for index, result in enumerate(results):
        by_order = exchanges[min(index, len(exchanges) - 1)]
        by_id.get(str(result.get("tool_call_id")), by_order).append(result)
    return [turn for exchange in exchanges for turn in exchange]


def _split_text_from_calls(turn: Turn) -> list[Turn]:
    if not (turn["content"] and "tool_calls" in turn):
        return [turn]
    return [_without_calls(turn), _calls_only_turn(turn["tool_calls"])]


def _reasoning_and_text(turn: Turn) -> str:
    texts = [str(turn.get("reasoning", "")), turn_text(turn)]
    return "\n\n".join(filter(None, texts))


def _move_reasoning_to_text(turn: Turn) -> Turn:
    """Joins the reasoning and the text beside a turn's calls, as its text."""
    if not (turn["content"] and "tool_calls" in turn):
        return turn
    kept = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    return kept | {"content": _reasoning_and_text(turn)}


def _move_latest_texts_to_reasoning(turns: list[Turn]) -> list[Turn]:
    """Makes the text beside each call since the last user turn a part of its reasoning.

    Gemma 4's template writes such text after the results and then ends the turn, so the model
    would have no turn to go on with. It shows no reasoning before the last user turn.
    """
    adapted = list(turns)
    for index in reversed(range(len(turns))):
        turn = turns[index]
        if turn["role"] == "user":
            break
        if turn["content"] and "tool_calls" in turn:
            reasoning = dict.fromkeys(REASONING_FIELDS, _reasoning_and_text(turn))
            adapted[index] = turn | reasoning | {"content": ""}
    return adapted


def _write_calls_as_text(turn: Turn, tool_format: ToolFormat) -> Turn:
    """Moves the calls into the turn's text, in the markup that the model is asked to write."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            arguments = parse_arguments(arguments)
        calls.append((call["function"]["name"], arguments))
    texts = [turn_text(turn), tool_format.write(calls)]
    return _without_calls(turn) | {"content": "\n".join(filter(None, texts))}


def _without_calls(turn: Turn) -> Turn:
    return {name: value for name, value in turn.items() if name != "tool_calls"}


def _calls_only_turn(calls: list[object]) -> Turn:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _name_results(turns: list[Turn]) -> list[Turn]:
    """Gives each tool result that has no `name` the name of its call."""
    name_of_id: dict[str, str] = {}
    named = []
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            name_of_id[str(call.get("id"))] = call["function"]["name"]
        if turn["role"] == "tool":
            turn = {"name": name_of_id.get(str(turn.get("tool_call_id")), "tool")} | turn
        named.append(turn)
    return named


def _rename_call_ids(turns: list[Turn], layout: str) -> list[Turn]:
    """Gives each call and its result an id in this layout, unless they have one already.

    The index counts the conversation's calls, as it does when the model writes the id itself.
    """
    renamed = []
    num_calls = 0
    new_ids: dict[str, list[str]] = {}  # a client may give several calls of a turn the same id
    for turn in turns:
        if "tool_calls" in turn:
            calls = []
            for call in turn["tool_calls"]:
                new_ids.pop(str(call.get("id")), None)
            for call in turn["tool_calls"]:
                old_id = str(call.get("id"))
                stated_index = re.search(r"[0-9]{1,6}$", old_id)
                name = call["function"]["name"]
                index = int(stated_index[0]) if stated_index else num_calls
                if old_id != fill_call_layout(layout, name=name, index=index):
                    index = num_calls
                calls.append(call | {"id": fill_call_layout(layout, name=name, index=index)})
                new_ids.setdefault(old_id, []).append(calls[-1]["id"])
                num_calls += 1
            turn = turn | {"tool_calls": calls}
        elif unanswered := new_ids.get(str(turn.get("tool_call_id"))):
            turn = turn | {"tool_call_id": unanswered.pop(0)}
        renamed.append(turn)
    return renamed


def _shorten_call_ids(turn: Turn, length: int) -> Turn:
    """Replaces each id of another length by its hash, so that calls and results still match."""

    def shorten(call_id: object) -> str:
        text = str(call_id)
        if len(text) == length:
            return text
        return blake2b(text.encode(errors="replace")).hexdigest()[:length]

    if turn["role"] in ("tool", "function"):
        return turn | {"tool_call_id": shorten(turn.get("tool_call_id"))}
    if "tool_calls" in turn:
        calls = [call | {"id": shorten(call.get("id"))} for call in turn["tool_calls"]]
        return turn | {"tool_calls": calls}
    return turn
