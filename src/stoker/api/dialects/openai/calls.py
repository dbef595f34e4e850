"""The `tool_calls` of a chat choice, for a whole reply or for one chunk after another."""

from collections.abc import Collection

from stoker.api.generate.custom_tools import CustomInput
from stoker.api.generate.job import Reader, Update
from stoker.api.web.http import Json


class CallWriter:
    """An instance follows one choice."""

    def __init__(self, custom_tools: Collection[str], first: Update) -> None:
        """`first` is the first update that it will be given."""
        self._custom_tools = custom_tools
        self._input: CustomInput | None = None  # of the open call, if its tool is a custom one
        if custom_tools and first.span.start:  # a derendered stream resumes in mid-reply
            reader = Reader(first.reader.number, first.choice, first.reader.shape)
            self.write(reader.read(first.span.start)._replace(finish_reason=None))

    def write(self, update: Update) -> dict[int, Json]:
        """The calls that the update begins or continues, by their index in the reply."""
        calls: dict[int, Json] = {}
        index = update.earlier_calls - 1

        def extend(kind: str, field: str, text: str) -> None:
            if text:
                call = calls.setdefault(index, {kind: {field: ""}})
                call[kind][field] += text

        def end_input() -> None:
            if self._input:
                extend("custom", "input", self._input.finish())
            self._input = None

        for piece in update.pieces:
            if piece.kind == "call":
                end_input()
                index += 1
                calls[index] = self._begin(piece.text, update.reader.new_call_id("call_"))
            elif piece.kind == "arguments" and self._input:
                extend("custom", "input", self._input.feed(piece.text))
            elif piece.kind == "arguments":
                extend("function", "arguments", piece.text)
        if update.finish_reason:
            end_input()
        return calls

    def _begin(self, name: str, call_id: str) -> Json:
        if name not in self._custom_tools:
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        self._input = CustomInput()
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": ""}}
