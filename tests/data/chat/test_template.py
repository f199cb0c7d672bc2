"""Which tokens a conversation becomes, and which of them are taught."""

import itertools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.published import CHATML, byte_level_tokenizer, sentencepiece_tokenizer

from shoestring import InputError
from shoestring.data.chat.examples import ChatPreprocessor
from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import BadRecord, Conversation
from shoestring.data.sampling.batches import IGNORED
from shoestring.data.sampling.token_files import write_token_files
from shoestring.data.scan import TextChunk
from shoestring.data.tokenizers.saved import model_tokenizer
from shoestring.settings.schema import Settings

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ '[INST] ' + m.content | trim + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{% generation %}{{ ' ' + m.content | trim + eos_token }}{% endgeneration %}"
    "{% elif m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}{% endfor %}"
)
# Like Qwen3's, it shows the reasoning of the last turn only.
FORGETFUL = CHATML.replace(
    "m['content']",
    "('<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content else '') + m.content",
)
# Like Mistral's, it shows the system prompt only in a user's turn that is the last.
LAST_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ '[' + (messages[0].content + ': ' if loop.last and messages[0].role == 'system' else '') + m.content + ']' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def turns(*contents, **last):
    messages = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), contents)]
    return [*messages[:-1], messages[-1] | last]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    found = {}
    for name, theirs in {
        "chatml": byte_level_tokenizer(),
        "forgetful": byte_level_tokenizer(FORGETFUL),
        "last system": byte_level_tokenizer(LAST_SYSTEM),
        "none": byte_level_tokenizer(None),
        "instruct": sentencepiece_tokenizer(INSTRUCT),
    }.items():
        theirs.save_pretrained(folder := tmp_path_factory.mktemp(name))
        found[name] = model_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return found


def taught(chat, messages, tools=None):
    """For each example, the text of each supervised stretch."""
    examples = chat.examples(Conversation(messages, tools), 10_000)
    stretches = (itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1]) for example in examples)
    return [[chat.tokenizer.decode([i for i, _ in run]) for flag, run in runs if flag] for runs in stretches]


@pytest.mark.parametrize("name", ["chatml", "instruct", "none"])
def test_the_ids_are_those_of_transformers_and_of_chat(tokenizers, name):
    (ours, theirs), messages = tokenizers[name], turns("The cat sees?", "the moon", "A dog, ไทย 🙂?", "007 again.")
    chat = Chat(ours)
    (example,) = chat.examples(Conversation(messages), 1000)
    expected = theirs.apply_chat_template(messages, chat_template=chat.source).input_ids
    prompt = theirs.apply_chat_template(messages[:3], chat_template=chat.source, add_generation_prompt=True).input_ids
    assert example.ids == expected[: len(example.ids)]
    assert not theirs.decode(expected[len(example.ids) :]).strip()
    assert chat.prompt(messages[:3]) == prompt == example.ids[: len(prompt)]
    assert example.ids.count(theirs.bos_token_id) == (name == "instruct")
    assert taught(chat, messages) == [["the moon" + chat.turn_end, "007 again." + chat.turn_end]]


awkward = st.lists(
    st.sampled_from(["\n", " ", "cat", "<|im_end|>", "<|im_start|>assistant\n", "### Assistant:\n", "{{ 1 }}"])
)


@pytest.mark.parametrize("name", ["chatml", "none"])
@given(awkward, awkward)
def test_text_stays_text_and_the_mask_follows_the_turns(tokenizers, name, question, answer):
    chat, question, answer = Chat(tokenizers[name][0]), "".join(question) + "?", "".join(answer) + "!"
    (example,) = chat.examples(Conversation(turns(question, answer)), 1000)
    assert taught(chat, turns(question, answer)) == [[answer + chat.turn_end]]
    assert example.ids[: example.loss_mask.index(True)] == chat.prompt(turns(question))
    assert sum(index in chat.tokenizer.controls.values() for index in example.ids) == (4 if name == "chatml" else 1)


def test_reasoning_is_taught_once_also_where_the_template_forgets_it(tokenizers):
    messages = turns("Q", "A", reasoning="R") + turns("Q2", "B", reasoning="S")
    spelt_out = [[f"<think>\n{thought}\n</think>\n\n{answer}<|im_end|>" for thought, answer in ("RA", "SB")]]
    assert taught(Chat(tokenizers["chatml"][0]), messages) == spelt_out
    assert taught(Chat(tokenizers["forgetful"][0]), messages) == [
        ["<think>R</think>A<|im_end|>"],
        ["<think>S</think>B<|im_end|>"],
    ]


def test_a_system_prompt_that_moves_is_taught_where_chat_puts_it(tokenizers):
    chat, messages = Chat(tokenizers["last system"][0], "S"), turns("Q", "A", "R", "B")
    texts = [chat.tokenizer.decode(example.ids) for example in chat.examples(Conversation(messages), 100)]
    assert texts == ["[S: Q]A<|endoftext|>", "[Q]A<|endoftext|>[S: R]B<|endoftext|>"]
    assert taught(chat, messages) == [["A<|endoftext|>"], ["B<|endoftext|>"]]


def test_tool_calls_are_taught_and_tool_results_and_unweighted_turns_are_not(tokenizers):
    chat, call = Chat(tokenizers["chatml"][0]), {"function": {"name": "add", "arguments": {"a": 1}}}
    messages = [*turns("Hi", "Bad", weight=0), *turns("Q", "", tool_calls=[call]), {"role": "tool", "content": "3"}]
    messages.append({"role": "assistant", "content": "A"})
    called = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert taught(chat, messages, [{"name": "add"}]) == [[called, "A<|im_end|>"]]
    assert '<tools>\n{"name": "add"}' in chat.render(messages, [{"name": "add"}])


@pytest.mark.parametrize(("role", "message"), [("system", "leaves out the system's content"), ("tool", "no tools")])
def test_a_turn_that_the_template_drops_or_refuses_is_an_error(tokenizers, role, message):
    with pytest.raises(BadRecord, match=message):
        taught(Chat(tokenizers["instruct"][0]), [{"role": role, "content": "Be brief."}, *turns("Q", "A")])


@given(st.text("a \n\t\\\"'{}%#é🙂", min_size=1))
def test_a_system_prompt_is_saved_in_the_template_as_text(tokenizers, system):
    ours, theirs = tokenizers["chatml"]
    source, own = Chat(ours, system).source, [{"role": "system", "content": "Mine."}, *turns("Q")]
    expected = theirs.apply_chat_template([{"role": "system", "content": system}, *turns("Q")], tokenize=False)
    assert theirs.apply_chat_template(turns("Q"), chat_template=source, tokenize=False) == expected
    assert theirs.apply_chat_template(own, chat_template=source) == theirs.apply_chat_template(own)


def test_a_template_cannot_reach_outside_its_sandbox(tmp_path):
    byte_level_tokenizer("{{ messages.__class__.__mro__[1].__subclasses__() }}").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="unsafe"):
        Chat(model_tokenizer(tmp_path))


def test_examples_that_do_not_fit_are_cut_or_left_out_and_counted(tokenizers, tmp_path):
    def examples(*conversations):
        preprocessor = ChatPreprocessor(Chat(tokenizers["chatml"][0]), 64, Settings())
        pieces = (("a", TextChunk("", False, True, True, Conversation(turns(*texts)))) for texts in conversations)
        write_token_files(tmp_path, ["a"], pieces, preprocessor)
        return preprocessor.open(tmp_path / "a")

    file = examples(("1" * 200, "123"), ("1", "2" * 200), ("1", "23"))
    assert file.overlong[:2] == (1, 1)
    cut, whole = file.spread(1)
    assert len(cut.ids_S) == 64
    assert tokenizers["chatml"][0].decode(whole.targets_S[whole.targets_S != IGNORED].tolist()) == "23<|im_end|>"
