"""Changes to a model's chat template for a new run. They are saved with the model, so that every program that
renders its prompts gives it the tokens that it was taught."""

import logging
import re

from shoestring.data.chat.template import TODAY, Chat
from shoestring.data.tokenizers.tokenizer import Tokenizer

_THINKING = "{{% set enable_thinking = {} %}}"
_OWN_SWITCH = re.compile(r"namespace\(\s*enable_thinking\s*=\s*true\s*\)")  # Nemotron Nano v2's reads no variable
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
log = logging.getLogger(__name__)


def _with_fixed_date(template: str) -> str:
    return _DATE_CALL.sub(lambda call: call[1] + TODAY.strftime(call[2]) + call[1], template)


def _with_thinking(template: str, *, has_reasoning: bool) -> str:
    """A model that is taught plain answers gets the empty think block in its prompt, and so never writes one."""
    for value in ("true", "false"):
        template = template.replace(_THINKING.format(value), "")
    if "enable_thinking" not in template:
        return template
    template = _OWN_SWITCH.sub("namespace(enable_thinking=enable_thinking)", template)
    return _THINKING.format("true" if has_reasoning else "false") + template


def _ending_as_it_can(template: str, tokenizer: Tokenizer) -> str:
    """A base model has never written its template's end token, and a frozen head cannot tell it from unused ones."""
    chat = Chat(tokenizer)
    if tokenizer.controls[chat.turn_end] in tokenizer.stop_ids or chat.turn_end not in template:
        return template
    log.info(
        "The model does not stop at %s, and --lora cannot teach it a new token. So turns end with %s instead.",
        chat.turn_end,
        tokenizer.end,
    )
    return template.replace(chat.turn_end, tokenizer.end)


def adapt_template(tokenizer: Tokenizer, *, has_reasoning: bool, is_head_frozen: bool) -> None:
    template = tokenizer.config.get("chat_template")
    if not template:
        return
    if is_head_frozen:
        template = _ending_as_it_can(template, tokenizer)
    tokenizer.config["chat_template"] = _with_thinking(_with_fixed_date(template), has_reasoning=has_reasoning)
