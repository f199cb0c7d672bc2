"""How runs of format 2 render a conversation. They resume on the tokens that they began with, so never correct it."""

import re
from typing import Any

from shoestring.data.chat.template import Chat, Places
from shoestring.data.readers.records import BadRecord, Message


class Format2Chat(Chat):
    def _find_places(self) -> None:
        self._places = Places(
            calls="tool_calls" in self.source,
            tools=bool(re.search(r"\btools\b", self.source)),
            reasoning_key="reasoning_content" if "reasoning_content" in self.source else None,
        )

    def _answering(self, asking: str, messages: list[Message], tools: list[Any] | None) -> str:
        return self._continuing(asking, messages, tools)

    def _require_kept(self, messages: list[Message], whole: str, _start: int) -> None:
        for message in messages:
            for key in ("content", "reasoning") if message is messages[-1] else ("content",):
                if self._hide(message.get(key, "")).strip() not in whole and message["role"] != "tool":
                    raise BadRecord(f"the model's chat template leaves out the {message['role']}'s {key}", "Remove it.")
