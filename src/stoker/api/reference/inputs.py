"""The objects inside requests that the routes read as plain JSON.

These types only describe. The routes accept more than they show, such as other spellings.
"""

from typing import Literal

from msgspec import Struct

from stoker.api.web.http import Json


class Typed(Struct, tag_field="type", kw_only=True):
    """A member of a union, which its `type` field tells from the others."""


# Chat completions


class TextPart(Typed, tag="text"):
    text: str


class ImageUrl(Struct):
    url: str


class ImagePart(Typed, tag="image_url"):
    image_url: ImageUrl


class CalledFunction(Struct):
    name: str
    arguments: str


class ChatFunctionCall(Typed, tag="function"):
    id: str
    function: CalledFunction


class CalledCustomTool(Struct):
    name: str
    input: str


class ChatCustomCall(Typed, tag="custom"):
    id: str
    custom: CalledCustomTool


class SystemMessage(Struct, tag_field="role", tag="system"):
    content: str | list[TextPart]


class DeveloperMessage(SystemMessage, tag="developer"):
    pass


class UserMessage(Struct, tag_field="role", tag="user"):
    content: str | list[TextPart | ImagePart]


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | list[TextPart] | None = None
    reasoning: str | None = None
    tool_calls: list[ChatFunctionCall | ChatCustomCall] | None = None


class ToolMessage(Struct, tag_field="role", tag="tool"):
    tool_call_id: str
    content: str | list[TextPart | ImagePart]


class FunctionDefinition(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatFunctionTool(Typed, tag="function"):
    function: FunctionDefinition
    defer_loading: bool | None = None


class CustomDefinition(Struct):
    name: str
    description: str | None = None
    format: Json | None = None


class ChatCustomTool(Typed, tag="custom"):
    custom: CustomDefinition


class ToolName(Struct):
    name: str


class NamedFunction(Typed, tag="function"):
    function: ToolName


class NamedCustomTool(Typed, tag="custom"):
    custom: ToolName


class ToolSubset(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction | NamedCustomTool]


class AllowedTools(Typed, tag="allowed_tools"):
    allowed_tools: ToolSubset


class TextFormat(Typed, tag="text"):
    pass


class JsonObjectFormat(Typed, tag="json_object"):
    pass


class NamedSchema(Struct):
    schema: Json
    name: str | None = None


class ChatSchemaFormat(Typed, tag="json_schema"):
    json_schema: NamedSchema


class StructuralTagFormat(Typed, tag="structural_tag"):
    format: Json | None = None
    structures: list[Json] | None = None
    triggers: list[str] | None = None


ChatMessage = SystemMessage | DeveloperMessage | UserMessage | AssistantMessage | ToolMessage
ToolMode = Literal["none", "auto", "required"]
ChatToolChoice = ToolMode | NamedFunction | NamedCustomTool | AllowedTools
ChatFormat = TextFormat | JsonObjectFormat | ChatSchemaFormat | StructuralTagFormat


# Responses. An item of a reply can be sent back as it came, so these describe both directions.


class InputText(Typed, tag="input_text"):
    text: str


class InputImage(Typed, tag="input_image"):
    image_url: str
    detail: str | None = None


class OutputText(Typed, tag="output_text"):
    text: str
    annotations: list[Json] | None = None
    logprobs: list[Json] | None = None


class ReasoningText(Typed, tag="reasoning_text"):
    text: str


class Item(Typed, kw_only=True):
    id: str | None = None
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class MessageItem(Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | InputImage | OutputText]


class ReasoningItem(Item, tag="reasoning"):
    content: list[ReasoningText] | None = None
    summary: list[Json] | None = None


class FunctionCallItem(Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class FunctionOutputItem(Item, tag="function_call_output"):
    call_id: str
    output: str | list[InputText | InputImage]


class CustomCallItem(Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class LocalShellCallItem(Item, tag="local_shell_call"):
    call_id: str
    action: Json


class ShellCallItem(LocalShellCallItem, tag="shell_call"):
    pass


class PatchCallItem(Item, tag="apply_patch_call"):
    call_id: str
    operation: Json


class ToolSearchCallItem(Item, tag="tool_search_call"):
    call_id: str
    arguments: Json
    execution: Literal["client"] = "client"


class LocalShellOutputItem(FunctionOutputItem, tag="local_shell_call_output"):
    pass


class ShellOutputItem(Item, tag="shell_call_output"):
    call_id: str
    output: list[Json]


class PatchOutputItem(FunctionOutputItem, tag="apply_patch_call_output"):
    pass


class ToolSearchOutputItem(Item, tag="tool_search_output"):
    call_id: str
    tools: list[Json]


class ItemReference(Typed, tag="item_reference"):
    id: str


class ResponsesFunctionTool(Typed, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ResponsesCustomTool(Typed, tag="custom"):
    name: str
    description: str | None = None
    format: Json | None = None


class NamespaceTool(Typed, tag="namespace"):
    name: str
    tools: list[ResponsesFunctionTool | ResponsesCustomTool]


class LocalShellTool(Typed, tag="local_shell"):
    pass


class ShellTool(Typed, tag="shell"):
    pass


class PatchTool(Typed, tag="apply_patch"):
    pass


class ToolSearchTool(Typed, tag="tool_search"):
    execution: Literal["client"]


class ResponsesNamedTool(Typed, tag="function"):
    name: str


class ResponsesAllowedTools(Typed, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[ResponsesNamedTool]


class SchemaFormat(Typed, tag="json_schema"):
    schema: Json
    name: str | None = None


OutputItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | LocalShellCallItem
    | ShellCallItem
    | PatchCallItem
    | ToolSearchCallItem
)
InputItem = (
    OutputItem
    | FunctionOutputItem
    | CustomOutputItem
    | LocalShellOutputItem
    | ShellOutputItem
    | PatchOutputItem
    | ToolSearchOutputItem
    | ItemReference
)
ResponsesTool = (
    ResponsesFunctionTool
    | ResponsesCustomTool
    | NamespaceTool
    | LocalShellTool
    | ShellTool
    | PatchTool
    | ToolSearchTool
)
ResponsesToolChoice = ToolMode | ResponsesNamedTool | ResponsesAllowedTools


# Messages


class Base64Source(Typed, tag="base64"):
    data: str
    media_type: str | None = None


class UrlSource(Typed, tag="url"):
    url: str


class ImageBlock(Typed, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Typed, tag="text"):
    data: str


class DocumentBlock(Typed, tag="document"):
    source: TextSource


class ThinkingBlock(Typed, tag="thinking"):
    thinking: str
    signature: str = ""


class ToolUseBlock(Typed, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolReferenceBlock(Typed, tag="tool_reference"):
    tool_name: str


class ToolResultBlock(Typed, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextPart | ImageBlock | DocumentBlock | ToolReferenceBlock] = ""


Block = TextPart | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock

# This gives the type to show for a field that its struct declares as plain JSON. The key is the
# struct's name and the field's.
FIELD_TYPES: dict[tuple[str, str], object] = {
    ("Conversation", "messages"): list[ChatMessage],
    ("Conversations", "messages"): list[list[ChatMessage]],
    ("Conversation", "tools"): list[ChatFunctionTool | ChatCustomTool] | None,
    ("ChatRequest", "tool_choice"): ChatToolChoice | None,
    ("GenerationRequest", "response_format"): ChatFormat | None,
    ("ResponsesRequest", "input"): str | list[InputItem],
    ("ResponsesRequest", "tools"): list[ResponsesTool],
    ("ResponsesRequest", "tool_choice"): ResponsesToolChoice,
    ("Text", "format"): TextFormat | JsonObjectFormat | SchemaFormat | None,
    ("Message", "content"): str | list[Block],
    ("CountTokensRequest", "system"): str | list[TextPart] | None,
    ("CountTokensRequest", "output_format"): SchemaFormat | None,
    ("OutputConfig", "format"): SchemaFormat | None,
}
