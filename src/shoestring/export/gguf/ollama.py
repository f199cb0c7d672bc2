"""A Modelfile for Ollama, whose templates are in Go's language. Ours is derived by rendering the model's own."""

import logging
import re
import uuid

from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import BadRecord
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.inference.sampling import Sampling

log = logging.getLogger(__name__)


def _is_safe(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops characters that do not print."""
    return '"""' not in text and text.replace("\n", "").isprintable()


def _literal(text: str) -> str:
    if _is_safe(text) and not re.search(r'[{}"]', text):
        return text
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'{{{{ "{escaped}" }}}}'


def _between(chat: Chat, *roles: str) -> list[str]:
    """What the template writes before, between and after turns of these roles."""
    mark = uuid.uuid4().hex
    parts = chat.render([{"role": role, "content": mark} for role in roles], asking=True).split(mark)
    if len(parts) != len(roles) + 1:
        raise BadRecord("the template leaves out a turn", "")
    start = chat.tokenizer.decode(chat.tokenizer.start)  # Ollama adds that itself
    return [parts[0].removeprefix(start), *parts[1:]]


def _template(chat: Chat) -> tuple[str, str | None]:
    """Return the template, and the system prompt that it uses when given none."""
    opening, asking = _between(chat, "user")
    _, answering, following, _ = _between(chat, "user", "assistant", "user")
    try:
        before, after, _ = _between(chat, "system", "user")
    except BadRecord:
        before = opening
        after = "\n\n"
    has_default = opening.startswith(before) and opening.endswith(after) and len(opening) > len(before + after)
    default = opening[len(before) : len(opening) - len(after)] if has_default else None
    opening, before, after, asking, answering, following = map(
        _literal, (opening, before, after, asking, answering, following)
    )
    if asking != answering:
        asking = "{{ if eq (len (slice $.Messages $i)) 1 }}" + asking + "{{ else }}" + answering + "{{ end }}"
    parts = [
        *("{{ if .System }}", before, "{{ .System }}", after, "{{ else }}", opening, "{{ end }}"),
        "{{ range $i, $_ := .Messages }}",
        *('{{ if eq .Role "user" }}{{ .Content }}', asking),
        *('{{ else if eq .Role "assistant" }}{{ .Content }}', following),
        "{{ end }}{{ end }}",
    ]
    return "".join(parts), default


def _sampling(tokenizer: Tokenizer) -> dict[str, float]:
    """As `chat` samples. Ollama's defaults differ, and its repeat penalty of 1.1 would change greedy answers too."""
    own = Sampling.of_model(tokenizer.sampling, {})
    if own.temperature == 0:
        return {"temperature": own.temperature, "repeat_penalty": own.repetition_penalty}
    return {
        "temperature": own.temperature,
        "top_k": own.top_k,
        "repeat_penalty": own.repetition_penalty,
        "top_p": own.top_p,
        "min_p": own.min_p,
    }


def modelfile(source: str, tokenizer: Tokenizer, context: int) -> str:
    """`source` is the GGUF file's path from the Modelfile's folder."""
    template: str | None = "{{ .Prompt }}"
    system = None
    stops = tokenizer.stop_ids
    if tokenizer.config.get("chat_template"):
        stops = (chat := Chat(tokenizer)).stop_ids
        try:
            template, system = _template(chat)
        except BadRecord as bad:
            template = None
            log.warning("The Modelfile leaves it to Ollama to choose a chat template, as %s.", bad.cause)
    lines = [f"FROM {source}"]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    if system and _is_safe(system):  # otherwise the template has it
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{tokenizer.decode([stop])}"' for stop in stops]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(tokenizer).items()]
    return "\n".join([*lines, f"PARAMETER num_ctx {context}", ""])
