"""Every chat template that the trl package carries: nothing is lost in silence, and prompts are transformers'."""

import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from support.published import asking

from shoestring.data.chat.adapting import adapt_template
from shoestring.data.chat.reasoning import without_reasoning
from shoestring.data.chat.template import Chat
from shoestring.data.chat.turns import answer
from shoestring.data.readers.records import BadRecord, Conversation
from shoestring.data.tokenizers.tokenizer import END, Tokenizer, bytes_tokenizer
from shoestring.export.gguf.ollama import modelfile

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# Those of vision models take only lists of parts.
NAMES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if not re.search("_training|llava|idefics|smolvlm", path.stem)
)
CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>'\"]+[|\uff5c]>|<\w+_of_turn>|<\|(?:channel|turn)>|<(?:channel|turn)\|>|\[/?THINK\]|<SPECIAL_\d+>"
)
# trl has neither. These treat reasoning as the published templates do.
WRITTEN_HERE = {
    # It takes reasoning only as a chunk of the content.
    "ministral": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
        "{{ m.content if m.content is string else '[THINK]' + m.content[0].thinking + '[/THINK]' }}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    # It opens a think block before a last answer too, and its switch is its own.
    "nemotron_nano_v2": (
        "{% set ns = namespace(enable_thinking=true) %}"
        "{% set start = '<think>\\n' if ns.enable_thinking else '<think></think>' %}"
        "{% for m in messages %}{{ '<SPECIAL_11>' + m.role | capitalize + '\\n' }}"
        "{% if m.role != 'assistant' %}{{ m.content + '\\n' }}{% else %}"
        "{{ start + m.content if loop.last else m.content.split('</think>')[-1].strip() }}{{ '\\n<SPECIAL_12>\\n' }}"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<SPECIAL_11>Assistant\\n' + start }}{% endif %}"
    ),
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide_at", "arguments": {"port": "Brest"}}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "tide_at", "description": "Tells tides.", "parameters": PARAMETERS}}]


def answering(content, **more):
    return {"role": "assistant", "content": content, **more}


RESULT = {"role": "tool", "name": "tide_at", "tool_call_id": "abcdefghi", "content": "06:10"}
# Each with what must be taught, and what must be seen.
CONVERSATIONS = {
    "plain": (
        [*asking("Why?"), answering("Because."), *asking("Sure?"), answering("Quite.")],
        ["Because.", "Quite."],
        [],
    ),
    "reasoning": ([*asking("Why?"), answering("Because.", reasoning="Ponder it.")], ["Ponder it.", "Because."], []),
    "tools": (
        [*asking("Tide?"), answering("", tool_calls=[CALL]), RESULT, answering("At six.")],
        ["tide_at", "Brest", "At six."],
        ["06:10", "Tells tides."],
    ),
}


def tokenizer_for(name, *, has_reasoning=False):
    template = WRITTEN_HERE.get(name) or (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_str(bytes_tokenizer().json)
    backend.add_special_tokens(["<s>", *sorted(set(CONTROL_TOKEN.findall(template)))])
    tokenizer = Tokenizer(backend, END, {"chat_template": template, "bos_token": "<s>", "eos_token": END})
    adapt_template(tokenizer, has_reasoning=has_reasoning, is_head_frozen=False)
    return tokenizer


def taught_text(tokenizer, examples):
    return tokenizer.decode([i for example in examples for i, is_taught in zip(*example, strict=True) if is_taught])


@pytest.mark.parametrize("name", NAMES)
def test_all_is_kept_or_refused_by_name_and_the_prompt_is_that_of_transformers(name):
    refused = {}
    for kind, (messages, learned, seen) in CONVERSATIONS.items():
        tokenizer = tokenizer_for(name, has_reasoning=kind == "reasoning")
        chat = Chat(tokenizer)
        try:
            examples = list(chat.examples(Conversation(messages, TOOLS if kind == "tools" else None), 100_000))
        except BadRecord as bad:
            refused[kind] = bad.cause
            continue
        assert all(text in taught_text(tokenizer, examples) for text in learned), kind
        assert all(text in tokenizer.decode(examples[-1].ids) for text in seen), kind
        last_turn = re.split(r"Why\?|Sure\?|06:10", tokenizer.decode(examples[-1].ids))[-1]
        assert last_turn.count("<think>") <= min(1, last_turn.count("</think>")), kind
        if kind != "tools":
            theirs = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.json), bos_token="<s>", eos_token=END
            )
            prompt = theirs.apply_chat_template(messages[:1], chat_template=chat.source, add_generation_prompt=True)
            assert examples[0].ids[: examples[0].loss_mask.index(True)] == prompt.input_ids == chat.prompt(messages[:1])
    assert "plain" not in refused
    assert all(re.search("leaves out the|refuses the conversation", cause) for cause in refused.values())


def test_r1_distill_is_taught_to_go_on_from_its_open_think_tag():
    tokenizer = tokenizer_for("deepseek_r1_distill", has_reasoning=True)
    examples = list(Chat(tokenizer).examples(Conversation(CONVERSATIONS["reasoning"][0]), 1000))
    assert tokenizer.decode(examples[0].ids).count("<think>\nPonder it.\n</think>\n\nBecause.") == 1
    assert taught_text(tokenizer, examples).startswith("Ponder it.")


@pytest.mark.parametrize(
    ("name", "expected", "controls"),
    [
        *(
            (name, "model\n<|channel>thought\nPonder it.\n<channel|>Because.<turn|>", ["<|channel>", "<channel|>"])
            for name in NAMES
            if name.startswith("gemma4")
        ),
        ("ministral", f"[/INST][THINK]Ponder it.[/THINK]Because.{END}", ["[THINK]", "[/THINK]"]),
        ("nemotron_nano_v2", "Assistant\n<think>\nPonder it.\n</think>\n\nBecause.\n<SPECIAL_12>", []),
    ],
)
def test_reasoning_is_taught_once_and_in_the_familys_own_tags(name, expected, controls):
    tokenizer = tokenizer_for(name, has_reasoning=True)
    (example,) = Chat(tokenizer).examples(Conversation(CONVERSATIONS["reasoning"][0]), 1000)
    assert tokenizer.decode(example.ids).endswith(expected)
    assert all(example.loss_mask[example.ids.index(tokenizer.controls[each])] for each in controls)
    assert without_reasoning(taught_text(tokenizer, [example])).startswith("Because.")


def test_nemotron_taught_plain_answers_has_its_think_block_closed():
    tokenizer = tokenizer_for("nemotron_nano_v2")
    (example,) = Chat(tokenizer).examples(Conversation(CONVERSATIONS["plain"][0][:2]), 1000)
    assert tokenizer.decode(example.ids).endswith("Assistant\n<think></think>Because.\n<SPECIAL_12>")
    assert taught_text(tokenizer, [example]) == "Because.\n<SPECIAL_12>"
    tokenizer.config["chat_template"] = WRITTEN_HERE["nemotron_nano_v2"]  # as under --keep-template
    (example,) = Chat(tokenizer).examples(Conversation(CONVERSATIONS["plain"][0][:2]), 1000)
    assert tokenizer.decode(example.ids).endswith("Assistant\n<think>\n\n</think>\n\nBecause.\n<SPECIAL_12>")


@pytest.mark.parametrize("text", ["[THINK]Hm.[/THINK]Yes.", "<|channel>thought\nHm.\n<channel|>Yes."])
def test_an_answer_in_the_data_may_have_any_familys_tags(text):
    assert answer(text, "").as_message() == answering("Yes.", reasoning="Hm.")


def test_qwen3_taught_plain_answers_is_given_its_empty_think_block():
    tokenizer = tokenizer_for("qwen3")
    examples = Chat(tokenizer).examples(Conversation(CONVERSATIONS["plain"][0]), 1000)
    assert taught_text(tokenizer, examples) == "Because.<|im_end|>Quite.<|im_end|>"
    assert "<think>\n\n</think>" in modelfile("./a.gguf", tokenizer, 100)
    adapt_template(tokenizer, has_reasoning=True, is_head_frozen=False)
    assert "<think>" not in tokenizer.decode(Chat(tokenizer).prompt(asking("Why?")))


def test_a_saved_template_reads_no_clock():
    assert 'strftime_now("' not in tokenizer_for("llama3_2").config["chat_template"]
