"""Writes the `tool_calls` of a chat choice, for a whole reply or for one chunk after another."""

from collections.abc import Collection

from stoker.api.generate.custom_tools import CustomInputDecoder
from stoker.api.generate.reader import ChoiceReader, ChoiceUpdate
from stoker.api.web.http import Json


class ToolCallWriter:
    """Follows one choice, and must be given its updates in order."""

    def __init__(self, custom_tool_names: Collection[str], first_update: ChoiceUpdate) -> None:
        self._custom_tool_names = custom_tool_names
        self._custom_input: CustomInputDecoder | None = None  # while a custom tool's call is open
        # A derendered stream resumes in mid-reply, perhaps inside the call of a custom tool. Going
        # through the earlier tokens again restores that call's decoder.
        if custom_tool_names and not first_update.is_first:
            resumed = first_update.reader
            earlier = ChoiceReader(resumed.index, resumed.choice, resumed.shape)
            self.write(earlier.read(first_update.span.start)._replace(finish_reason=None))

    def write(self, update: ChoiceUpdate) -> dict[int, Json]:
        """Returns the calls that the update begins or continues, by their index in the reply."""
        calls: dict[int, Json] = {}
        index = update.num_earlier_calls - 1  # of the open call

        def extend(kind: str, field: str, text: str) -> None:
            if text:
                call = calls.setdefault(index, {kind: {field: ""}})
                call[kind][field] += text

        def end_custom_input() -> None:
            if self._custom_input:
                extend("custom", "input", self._custom_input.finish())
            self._custom_input = None

        for delta in update.deltas:
            if delta.kind == "call":
                end_custom_input()
                index += 1
                calls[index] = self._begin_call(delta.text, update.reader.new_call_id("call_"))
            elif delta.kind == "arguments" and self._custom_input:
                extend("custom", "input", self._custom_input.feed(delta.text))
            elif delta.kind == "arguments":
                extend("function", "arguments", delta.text)
        if update.finish_reason:
            end_custom_input()
        return calls

    def _begin_call(self, name: str, call_id: str) -> Json:
        if name not in self._custom_tool_names:
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        self._custom_input = CustomInputDecoder()
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": ""}}
