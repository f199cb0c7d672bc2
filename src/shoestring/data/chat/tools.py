"""Tool calls and tool definitions of each API, in the form that chat templates take: that of OpenAI's chat."""

import ast
import re
from typing import Any

from shoestring.data.chat.values import (
    as_list,
    as_structure,
    as_text,
    first_of,
    is_blank,
    python_syntax,
    snake_keys,
    structure_in_cell,
)
from shoestring.data.readers.records import BadRecord, ToolCall

_NAME = ("name", "tool_name")
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI, Llama, Gemini, Anthropic
_ABOUT_A_CALL = {*_NAME, *_ARGUMENTS, "type", "id", "call_id", "tool_use_id", "index", "status", "cache_control"}
_SCHEMA = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")  # Anthropic, MCP, Gemini
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FIX = 'Write {"function": {"name": ..., "arguments": {...}}}.'


def tool_call(value: object) -> ToolCall:
    value = structure_in_cell(value, "tool_calls")
    outer = snake_keys(value) if isinstance(value, dict) else {}
    inner = structure_in_cell(outer.get("function"), "function")
    function = snake_keys(inner) if isinstance(inner, dict) else outer
    name = first_of(function, *_NAME)
    if not isinstance(name, str):
        raise BadRecord("a tool call names no function", _FIX)
    arguments = first_of(function, *_ARGUMENTS)
    if is_blank(arguments):
        if unknown := [key for key, item in function.items() if key not in _ABOUT_A_CALL and not is_blank(item)]:
            raise BadRecord(f'a tool call has no "arguments", but the unknown key "{unknown[0]}"', _FIX)
        arguments = {}
    arguments = as_structure(arguments, "arguments")
    if not is_blank(arguments) and not isinstance(arguments, dict | list):
        raise BadRecord('the "arguments" of a tool call are not an object', _FIX)
    call: ToolCall = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    # In the Responses API a result refers to `call_id`, and `id` is that of the item.
    if call_id := first_of(outer, "call_id", "id", "tool_use_id"):
        return {"id": as_text(call_id, "id"), **call}
    return call


def _python_call(node: ast.expr) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": arguments}


def _python_calls(text: str, name: str) -> list[dict[str, Any]]:
    """As OLMo's data has them: tide(port="Brest"), one a line or in a list."""
    calls = []
    try:
        for statement in python_syntax(text, name).body:
            if not isinstance(statement, ast.Expr):
                raise ValueError
            nodes = statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]
            calls += [_python_call(node) for node in nodes]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRecord(f'"{name}" is neither JSON nor calls with named, literal arguments', _FIX) from None
    return calls


def tool_calls(value: object, name: str) -> list[ToolCall]:
    """One call or a list of them, which may be written out as text."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        if not _TAGGED.sub("", value).strip():
            value = [as_structure(text, name) for text in _TAGGED.findall(value)]
        elif re.match(r"[\s\[]*[\w.]+\(", value):
            value = _python_calls(value, name)
    return [tool_call(call) for call in as_list(as_structure(value, name))]


def _json_schema(value: Any) -> Any:
    """Gemini writes the names of types in capitals."""
    if isinstance(value, list):
        return [_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _json_schema(item) for key, item in value.items()}
    if schema.get("type") in _GEMINI_TYPES:
        schema["type"] = schema["type"].lower()
    return schema


def _decoded(tool: dict[str, Any]) -> dict[str, Any]:
    """Parquet cannot hold schemas of differing shapes, so datasets store each as JSON text."""
    inner = {key: structure_in_cell(tool[key], key) for key in ("function", "parameters", *_SCHEMA) if key in tool}
    if isinstance(function := inner.get("function"), dict):
        inner["function"] = _decoded(function)
    return tool | inner


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool or tool.get("type", "function") not in ("function", "custom"):
        return tool  # already in that form, or a tool of the API's own such as web_search
    function = {
        "parameters" if key in _SCHEMA else key: item
        for key, item in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": _json_schema(function)}


def tool_definitions(value: object, name: str) -> list[Any]:
    if is_blank(value):
        return []
    definitions = []
    for entry in as_list(as_structure(value, name) or []):
        tool = as_structure(entry, name)  # some files hold a list of JSON texts
        if not isinstance(tool, dict):
            raise BadRecord(f'"{name}" is not a list of tools', 'Write [{"name": ..., "parameters": {...}}, ...].')
        if declared := snake_keys(tool).get("function_declarations"):  # Gemini
            definitions += tool_definitions(declared, name)
        else:
            definitions.append(_definition(_decoded(tool)))
    return definitions
