"""The exports of chat apps. Those of ChatGPT, Claude and Open WebUI are read as they are shown; others are named."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from shoestring.data.chat.values import as_list
from shoestring.data.readers.records import BadRecord, Message

Remark = Callable[[str], None]
_TOOLS_REMARK = "the app's own tool calls and their results are left out, as it does not show them"
# ChatGPT sets citations and names between characters for private use.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*",\\s*("(?:[^"\\\\]|\\\\.)*")[^\ue201]*\ue201')
_CITATION = re.compile(" ?\ue200[^\ue201]*\ue201|[\ue203-\ue206]|【\\d[^】†]*†[^】]*】")
_THINKING = re.compile(r'\s*<details type="reasoning".*?</summary>(.*?)</details>\s*', re.DOTALL)
# The keys of a record of each app, and those of its first message.
_UNSUPPORTED: dict[str, tuple[set[str], set[str]]] = {
    "DeepSeek": ({"mapping", "inserted_at"}, set()),
    "Discord": ({"guild", "channel", "messages"}, set()),
    "Gemini": ({"header", "title", "time", "products"}, set()),
    "Google Chat": ({"messages"}, {"creator", "created_date"}),
    "Grok": ({"conversation", "responses"}, set()),
    "LibreChat": ({"conversationId", "messages"}, {"isCreatedByUser"}),
    "LM Studio": ({"messages"}, {"versions", "currentlySelected"}),
    "Messenger or Instagram": ({"participants", "messages"}, {"sender_name"}),
    "SillyTavern": ({"is_user", "mes"}, set()),
    "SillyTavern's": ({"user_name", "character_name", "chat_metadata"}, set()),
    "Slack": ({"type", "user", "ts", "text"}, set()),
    "Telegram": ({"type", "messages"}, {"date", "type", "id"}),
    "Telegram's": ({"about", "chats"}, set()),
}


def unsupported_app(record: object) -> str | None:
    if not isinstance(record, dict):
        return None
    first = next(iter(as_list(record.get("messages"))), None)
    inner = first.keys() if isinstance(first, dict) and "role" not in first else set[str]()
    apps = (
        app for app, (keys, of_a_message) in _UNSUPPORTED.items() if keys <= record.keys() and of_a_message <= inner
    )
    return next((app.removesuffix("'s") for app in apps), None)


def _branch(nodes: dict[str, Any], last: str, parent_key: str) -> list[Any]:
    """An edited question or a regenerated answer starts a branch. This is the one that the app shows."""
    branch: dict[str, Any] = {}
    while last in nodes and last not in branch:
        branch[last] = nodes[last]
        last = nodes[last].get(parent_key)
    return list(branch.values())[::-1]


def _chatgpt(record: dict[str, Any], remark: Remark) -> Iterator[Message]:
    nodes = record["mapping"]
    for node in _branch(nodes, record["current_node"] or list(nodes)[-1], "parent"):
        message = node.get("message")
        if not message or (message.get("metadata") or {}).get("is_visually_hidden_from_conversation"):
            continue
        role = message["author"]["role"]
        content = message["content"]
        if role == "tool" or message.get("recipient") not in (None, "all"):
            remark(_TOOLS_REMARK)
        elif content.get("content_type") in ("text", "multimodal_text"):
            parts = [part if isinstance(part, str) else part.get("text") for part in content.get("parts") or ()]
            if None in parts or (message.get("metadata") or {}).get("attachments"):
                raise _lacks_a_file()
            text = _ENTITY.sub(lambda entity: json.loads(entity[1]), "\n".join(map(str, parts)))
            yield {"role": role, "content": _CITATION.sub("", text)}


def _claude(record: dict[str, Any], remark: Remark) -> Iterator[Message]:
    messages = record["chat_messages"]
    if messages and messages[-1].get("parent_message_uuid"):
        messages = _branch({each["uuid"]: each for each in messages}, messages[-1]["uuid"], "parent_message_uuid")
    for message in messages:
        parts = message.get("content") or [{"type": "text", "text": message["text"]}]
        if any(part["type"].startswith("tool") for part in parts):
            remark(_TOOLS_REMARK)
        attached = [each["extracted_content"] for each in message.get("attachments") or ()]
        if len(message.get("files") or ()) > len(attached):
            raise _lacks_a_file()
        texts = attached + [part["text"] for part in parts if part["type"] == "text"]
        yield {"role": message["sender"], "content": "\n\n".join(filter(str.strip, texts))}


def _open_webui(record: dict[str, Any], _: Remark) -> Iterator[Message]:
    chat = record["chat"]
    yield {"role": "system", "content": (chat.get("params") or {}).get("system") or ""}
    for message in _branch(chat["history"]["messages"], chat["history"]["currentId"], "parentId"):
        if message.get("files"):
            raise _lacks_a_file()
        yield {"role": message["role"], "content": _THINKING.sub("", message["content"])}


def _lacks_a_file() -> BadRecord:
    return BadRecord("the conversation is about a picture or a file, which its text does not hold", "Remove it.")


def _reader(record: object) -> Callable[[dict[str, Any], Remark], Iterator[Message]] | None:
    if not isinstance(record, dict):
        return None
    if record.keys() >= {"mapping", "current_node"}:
        return _chatgpt
    if record.keys() >= {"uuid", "chat_messages"}:
        return _claude
    return _open_webui if isinstance(record.get("chat"), dict) and "history" in record["chat"] else None


def is_export(record: object) -> bool:
    return bool(_reader(record) or unsupported_app(record))


def as_conversation(record: Any, remark: Remark) -> object:
    """A record with `messages`, or a `BadRecord`. Whatever is not from one of these apps stays as it is."""
    if (read := _reader(record)) is None:
        return record
    messages: list[Message] = []
    try:
        for message in read(record, remark):
            if not message["content"].strip():
                continue
            if messages and messages[-1]["role"] == message["role"]:  # as before and after a search
                messages[-1]["content"] += "\n\n" + message["content"]
            else:
                messages.append(message)
    except BadRecord as bad:
        return bad
    except (LookupError, TypeError, AttributeError, ValueError):
        return BadRecord("the conversation is not laid out as its app's exports are", "Export it again.")
    return {"messages": messages}
