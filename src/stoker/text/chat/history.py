"""Recasts the turns of a conversation that a template would refuse or leave out.

A recast turn's form depends only on its neighbours, so an earlier prompt stays a prefix of the next
one, up to its last turn.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import takewhile

from stoker.text.chat.probes import Abilities, Verdict
from stoker.text.chat.turns import Turn, turn_kind, turn_text
from stoker.text.formats import ToolFormat
from stoker.text.schemas import parse_arguments

_SHORT_ID_LENGTH = 9
_INSTRUCTING = ("system", "developer")


def recasts(turns: list[Turn], template: Abilities, calls: ToolFormat) -> Iterator[list[Turn]]:
    """Yields forms of a conversation to try, from the most faithful to the most widely accepted.

    The first mends only what the template would silently drop, so it is otherwise what transformers
    would be given. The second also mends what the template is known to refuse. The last has nothing
    but questions and answers, in turn.
    """
    if calls.id_length:
        turns = [_with_short_ids(turn, calls.id_length) for turn in turns]
    yield _shown(turns, template, calls, {Verdict.DROPPED})
    yield _accepted(turns, template, calls)
    yield _plain(turns, calls, keep_system=template.role("system") is Verdict.SHOWN)


def _shown(
    turns: list[Turn], template: Abilities, form: ToolFormat, faults: set[Verdict]
) -> list[Turn]:
    """Recasts each kind of turn on which the template's verdict is among `faults`."""
    turns = [
        _with_known_role(turn, template, faults, is_first=place == 0)
        for place, turn in enumerate(turns)
    ]
    if any("tool_calls" in turn for turn in turns):
        if template.calls in faults:
            turns = [_with_written_calls(turn, form) for turn in turns]
        else:
            if template.parallel_calls in faults:
                turns = _one_call_to_a_turn(turns)
            if template.calls_beside_text in faults:
                turns = [each for turn in turns for each in _text_before_calls(turn)]
            first = next(turn for turn in turns if turn["role"] not in _INSTRUCTING)
            if "tool_calls" in first and template.opening_calls in faults:
                turns = _with_a_question_first(turns, "")

    def is_stray(place: int, role: str) -> bool:
        if role == "system":
            return place > 0 and template.late(role) in faults
        return role == "tool" and template.role(role) in faults

    return _absorbed(turns, [is_stray(place, turn["role"]) for place, turn in enumerate(turns)])


def _accepted(turns: list[Turn], template: Abilities, form: ToolFormat) -> list[Turn]:
    """Recasts what the template drops, and every kind and order of turns that it refuses."""
    if not template.takes_any_call_id:
        turns = [_with_short_ids(turn, _SHORT_ID_LENGTH) for turn in turns]
    if not template.takes_nameless_results:
        turns = _with_named_results(turns)
    if not template.takes_empty_answers:
        turns = [turn for turn in turns if not _is_empty_answer(turn)]
    turns = _shown(turns, template, form, {Verdict.DROPPED, Verdict.REFUSED})
    if turns and turns[0]["role"] == "system" and template.role("system") is Verdict.REFUSED:
        turns = _absorbed(turns, [place == 0 for place in range(len(turns))])
    if not template.takes_unpaired_calls:
        turns = _with_calls_paired(turns, form)
    joins = set()
    if not template.takes_repeated_roles:
        joins |= {("user", "user"), ("assistant", "assistant")}
    if not template.takes_calls_after_answer:
        joins.add(("assistant", "calling"))
    if not template.takes_question_after_result:
        joins.add(("tool", "user"))
    turns = _with_neighbours_joined(turns, joins)
    if template.takes_no_question:
        return turns
    return _with_a_question_first(turns, "")


def _plain(turns: list[Turn], form: ToolFormat, *, keep_system: bool) -> list[Turn]:
    plain: list[Turn] = []
    for turn in turns:
        role = turn["role"]
        if role in _INSTRUCTING and keep_system and (not plain or plain[-1]["role"] == "system"):
            role = "system"
        elif role in (*_INSTRUCTING, "tool", "function"):
            role = "user"
        if content := _with_written_calls(turn, form)["content"]:
            plain.append({"role": role, "content": content})
    joins = {(role, role) for role in ("system", "user", "assistant")}
    return _with_a_question_first(_with_neighbours_joined(plain, joins), "...")


def _with_known_role(
    turn: Turn, template: Abilities, faults: set[Verdict], *, is_first: bool
) -> Turn:
    """Some templates know a developer's turn only at the top, and few know a function's."""
    if turn["role"] == "developer":
        if is_first:
            verdict = template.role("developer")
            is_unknown = verdict in faults and verdict is not template.role("system")
        else:
            is_unknown = template.late("developer") in faults
        return turn | {"role": "system"} if is_unknown else turn
    if turn["role"] == "function" and template.role("function") in faults:
        return turn | {"role": "tool"}
    return turn


def _absorbed(turns: list[Turn], strays: list[bool]) -> list[Turn]:
    """Each stray turn joins the one before it, or after an assistant's becomes a user's turn.

    To join a tool's result, and not open a user's turn, keeps templates from dropping the reasoning
    of the turns before, as they do at each new question.
    """
    groups: list[list[Turn]] = []
    recast = False  # the last turn became a user's here, so a real one that follows joins it
    for turn, stray in zip(turns, strays, strict=True):
        previous = groups[-1][0]["role"] if groups else None
        if stray and previous and turn["role"] == "system" and not turn["content"]:
            continue
        joins_system = previous in _INSTRUCTING and turn["role"] == "system"
        if (stray and (previous in ("user", "tool") or joins_system)) or (
            recast and turn["role"] == "user"
        ):
            groups[-1].append(turn)
        else:
            groups.append([{"role": "user", "content": turn["content"]} if stray else turn])
            recast = stray
    return list(map(_joined, groups))


def _with_neighbours_joined(turns: list[Turn], joins: set[tuple[str, str]]) -> list[Turn]:
    """`joins` holds pairs of `turn_kind`s. A turn of the second is added to a turn of the first."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if groups and (turn_kind(groups[-1][0]), turn_kind(turn)) in joins:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return list(map(_joined, groups))


def _joined(turns: list[Turn]) -> Turn:
    """One turn in the first one's role, with a blank line between the contents."""
    if len(turns) == 1:
        return turns[0]
    contents = [turn["content"] for turn in turns if turn["content"]]
    joined = dict(turns[0])
    if all(isinstance(content, str) for content in contents):
        joined["content"] = "\n\n".join(contents)
    else:
        parts: list[object] = []
        joined["content"] = parts
        for content in contents:
            first, *rest = [content] if isinstance(content, str) else content
            parts += ["\n\n" + first if parts and isinstance(first, str) else first, *rest]
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _with_a_question_first(turns: list[Turn], question: str) -> list[Turn]:
    """Qwen's templates do not count a user's turn that holds only a tool's result."""
    start = len(list(takewhile(lambda turn: turn["role"] in _INSTRUCTING, turns)))
    if start < len(turns) and turns[start]["role"] == "user":
        text = turn_text(turns[start]).strip()
        if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
            return turns
    return [*turns[:start], {"role": "user", "content": question}, *turns[start:]]


def _is_empty_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def _with_calls_paired(turns: list[Turn], form: ToolFormat) -> list[Turn]:
    """Calls that no result follows become text, and so do results that follow no call."""
    paired, strays, awaited = [], [], False
    for place, turn in enumerate(turns):
        is_result = turn["role"] == "tool"
        if place + 1 < len(turns) and turns[place + 1]["role"] != "tool":
            turn = _with_written_calls(turn, form)
        paired.append(turn)
        strays.append(is_result and not awaited)
        awaited = awaited if is_result else "tool_calls" in turn
    return _absorbed(paired, strays)


def _one_call_to_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its own result, as if the model had made them one at a time."""
    split: list[Turn] = []
    place = 0
    while place < len(turns):
        turn = turns[place]
        place += 1
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            split.append(turn)
            continue
        steps = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        steps[0][0] = turn | {"tool_calls": calls[:1]}
        by_id = {str(call.get("id")): step for call, step in zip(calls, steps, strict=True)}
        if len(by_id) < len(calls):  # the ids tell nothing, so results go by their order
            by_id = {}
        first_result = place
        while place < len(turns) and turns[place]["role"] == "tool":
            in_order = steps[min(place - first_result, len(steps) - 1)]
            by_id.get(str(turns[place].get("tool_call_id")), in_order).append(turns[place])
            place += 1
        split += [each for step in steps for each in step]
    return split


def _text_before_calls(turn: Turn) -> list[Turn]:
    if not (turn["content"] and "tool_calls" in turn):
        return [turn]
    said = {name: value for name, value in turn.items() if name != "tool_calls"}
    return [said, {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}]


def _with_written_calls(turn: Turn, form: ToolFormat) -> Turn:
    """The calls become text in the markup that the model is asked to write."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        name, given = call["function"]["name"], call["function"]["arguments"]
        calls.append((name, parse_arguments(given) if isinstance(given, str) else given))
    rest = {name: value for name, value in turn.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn_text(turn), form.write(calls)]))}


def _with_named_results(turns: list[Turn]) -> list[Turn]:
    names: dict[str, str] = {}
    named = []
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if turn["role"] == "tool":
            turn = {"name": names.get(str(turn.get("tool_call_id")), "tool")} | turn
        named.append(turn)
    return named


def _with_short_ids(turn: Turn, length: int) -> Turn:
    def short(call_id: object) -> str:
        if len(text := str(call_id)) == length:
            return text
        return blake2b(text.encode(errors="replace")).hexdigest()[:length]

    if turn["role"] in ("tool", "function"):
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [c | {"id": short(c.get("id"))} for c in turn["tool_calls"]]}
    return turn
