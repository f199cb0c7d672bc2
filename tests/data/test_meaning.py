"""What is taught from records in the layouts of the common tools, and from the containers that hold them."""

import json
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from support import scan

from shoestring import InputError
from shoestring.data.chat.turns import supervised_turns
from shoestring.data.readers.sources import find_sources

CASES = Path(__file__).parent.parent / "fixtures/cases"
TIDE = {"name": "tide", "arguments": {"port": "Brest"}}
ROWS = [{"question": "Open on Sunday?", "answer": "No."}, {"question": "Parking?", "answer": "Yes."}]


def conversations(path, **settings):
    return list(scan(path, **settings).documents())


def taught(path, **settings):
    return [
        [each.messages[i]["content"] for i in supervised_turns(each.messages)]
        for each in conversations(path, **settings)
    ]


def written(tmp_path, *records):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def outline(conversation):
    """Each turn's role, reasoning, content and calls."""
    return [
        (m["role"], m.get("reasoning"), m["content"], [call["function"] for call in m.get("tool_calls", ())])
        for m in conversation.messages
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("turns-in-prompt.jsonl", [["4"], ["4"]]),
        ("loss-mask.jsonl", [["4"]]),
        ("good-and-bad.jsonl", [["4"]]),
        ("value-parts.jsonl", [["Hello."]]),
        ("wrapped.json", [["No."], ["Yes."]]),
        ("turns-in-a-cell.csv", [["Hello."]]),
        ("reasoning-part.jsonl", [["4"]]),
    ],
)
def test_the_answers_that_are_taught(name, expected):
    assert taught(CASES / name) == expected


@pytest.mark.parametrize(
    ("name", "index", "expected"),
    [
        ("call-parameters.jsonl", 1, ("assistant", None, "", [TIDE])),
        ("function-calls.jsonl", 1, ("assistant", None, "", [TIDE])),
        ("function-calls.jsonl", 2, ("tool", None, "06:10", [])),
        ("speech-then-call.jsonl", 1, ("assistant", None, "Let me check.", [TIDE])),
        ("tool-result-object.jsonl", 2, ("tool", None, '{"high": "06:10"}', [])),
        ("reasoning-part.jsonl", 1, ("assistant", "Add them.", "4", [])),
    ],
)
def test_calls_results_and_reasoning_are_kept_apart(name, index, expected):
    assert outline(conversations(CASES / name)[0])[index] == expected


def test_the_nulls_that_parquet_adds_are_no_arguments():
    calls = [
        call
        for each in conversations(CASES / "padded-structs.parquet")
        for *_, calls in outline(each)
        for call in calls
    ]
    assert len({frozenset(call["arguments"]) for call in calls}) > 1
    assert "null" not in json.dumps(calls)


ASKED = "Tide at Brest?"
SAME_EXCHANGE = {
    "OpenAI chat": {
        "messages": [
            turn("user", ASKED),
            turn(
                "assistant",
                "Checking.",
                reasoning_content="Ask.",
                tool_calls=[{"id": "1", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}],
            ),
            turn("tool", "06:10", tool_call_id="1"),
            turn("assistant", "At six."),
        ]
    },
    "OpenAI Responses": {
        "input": [turn("user", [{"type": "input_text", "text": ASKED}])],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask."}]},
            {"type": "message", **turn("assistant", [{"type": "output_text", "text": "Checking."}])},
            {"type": "function_call", "call_id": "1", "name": "tide", "arguments": '{"port": "Brest"}'},
            {"type": "function_call_output", "call_id": "1", "output": "06:10"},
            {"type": "message", **turn("assistant", [{"type": "output_text", "text": "At six."}])},
        ],
    },
    "Anthropic": {
        "messages": [
            turn("user", ASKED),
            turn(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Ask.", "signature": "x"},
                    {"type": "text", "text": "Checking."},
                    {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Brest"}},
                ],
            ),
            turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "06:10"}]}]),
            turn("assistant", "At six."),
        ]
    },
    "Gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": ASKED}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Ask.", "thought": True},
                    {"text": "Checking."},
                    {"functionCall": {"name": "tide", "args": {"port": "Brest"}}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": "06:10"}}]},
            {"role": "model", "parts": [{"text": "At six."}]},
        ]
    },
    "LlamaFactory": {
        "conversations": [
            {"from": "human", "value": ASKED},
            {"from": "gpt", "value": "<think>Ask.</think>Checking."},
            {"from": "function_call", "value": json.dumps(TIDE)},
            {"from": "observation", "value": "06:10"},
            {"from": "gpt", "value": "At six."},
        ]
    },
    "ms-swift": {
        "messages": [
            turn("user", ASKED),
            turn("assistant", "<think>Ask.</think>Checking."),
            turn("tool_call", json.dumps(TIDE)),
            turn("tool_response", "06:10"),
            turn("assistant", "At six."),
        ]
    },
}


@pytest.mark.parametrize("layout", SAME_EXCHANGE)
def test_each_layout_gives_the_same_conversation(tmp_path, layout):
    assert outline(*conversations(written(tmp_path, SAME_EXCHANGE[layout]))) == [
        ("user", None, ASKED, []),
        ("assistant", "Ask.", "Checking.", [TIDE]),
        ("tool", None, "06:10", []),
        ("assistant", None, "At six.", []),
    ]


@pytest.mark.parametrize(
    ("on_the_turn", "on_the_record"),
    [
        *(({key: no}, {}) for key, no in [("weight", 0), ("loss", False), ("train", "false"), ("masked", True)]),
        ({}, {"loss_mask": [0, 0, 0, 1]}),
        ({}, {"loss_mask": [False, True]}),
        ({}, {"mask_history": True}),
    ],
    ids=str,
)
def test_a_mask_is_obeyed_however_it_is_spelt(tmp_path, on_the_turn, on_the_record):
    turns = [turn("user", "2+2?"), turn("assistant", "5", **on_the_turn), turn("user", "No."), turn("assistant", "4")]
    assert taught(written(tmp_path, {"messages": turns} | on_the_record)) == [["4"]]


@pytest.mark.parametrize("columns", [None, "prompt=prompt,response=completion"])
@pytest.mark.parametrize(
    "bad", [{"label": False}, {"kto_tag": False}, {"is_correct": "no"}, {"rejected": True}], ids=str
)
def test_a_bad_answer_is_left_out_and_that_is_said(tmp_path, caplog, bad, columns):
    path = written(tmp_path, {"prompt": "2+2?", "completion": "5"} | bad, {"prompt": "2+2?", "completion": "4"})
    assert taught(path, columns=columns) == [["4"]]
    assert f'"{min(bad)}" marks as bad' in caplog.text


@pytest.mark.parametrize("implicit", [True, False])
def test_preference_pairs_are_named_and_the_advice_teaches_the_chosen_answer(tmp_path, implicit):
    path = (
        CASES / "chosen-rejected.jsonl"
        if implicit
        else written(tmp_path, {"prompt": "2+2?", "rejected": "5", "chosen": "4"})
    )
    with pytest.raises(InputError, match="preference pair") as error:
        scan(path)
    columns = re.search(r"--columns (\S+)\.", str(error.value))[1]
    assert taught(path, columns=columns) == [["4"]]
    with pytest.raises(InputError, match="worse answers"):
        scan(path, columns=columns.replace("chosen", "rejected"))


def test_a_key_that_may_change_the_meaning_is_named(tmp_path, caplog):
    scan(written(tmp_path, ROWS[0] | {"images": ["a.png"], "id": 3}))
    assert 'the key "images" is not understood' in caplog.text
    assert '"id"' not in caplog.text
    with pytest.raises(InputError, match="token_mask"):
        scan(written(tmp_path, {"messages": [turn("user", "Q"), turn("assistant", "A", token_mask=[1, 0])]}))


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    pd.DataFrame(ROWS).to_json(tmp_path / "a.json", orient=orient)
    assert taught(tmp_path / "a.json") == [["No."], ["Yes."]]


def test_a_wrapped_list_is_streamed_and_its_other_lists_are_reported(tmp_path):
    rows = [{"question": f"{number}?", "answer": "x" * 1000} for number in range(9000)]
    (path := tmp_path / "a.json").write_text(json.dumps({"info": {"v": [1]}, "train": rows, "test": ROWS, "end": 1}))
    found = scan(path)
    assert (found.stats.layouts.total(), dict(found.stats.skipped)) == (9000, {'in the list "test"': 2})
    path.write_text(json.dumps({"data": ROWS})[:-1])
    with pytest.raises(InputError, match="cut short"):
        scan(path)


@pytest.mark.parametrize(
    ("record", "question", "answer"),
    [
        (
            {"data": [{"paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}]},
            "Q\n\nC",
            "A",
        ),
        ({"question": "Q", "context": "C", "answers": {"text": ["A", "A"], "answer_start": [0, 0]}}, "Q\n\nC", "A"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "Q\n\nA. x\nB. y", "B. y"),
        (
            {"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "A"},
            "Q\n\nA. x\nB. y",
            "A. x",
        ),
        ({"question": "Q", "A": "x", "B": "y", "answer": "B"}, "Q\n\nA. x\nB. y", "B. y"),
        ({"question": {"stem": "Q", "choices": [{"label": "A", "text": "x"}]}, "answerKey": "A"}, "Q\n\nA. x", "A. x"),
        ({"question": "Q", "passage": "C", "answer": True}, "Q\n\nC", "true"),
    ],
    ids=["SQuAD", "SQuAD on the Hub", "MMLU", "ARC", "MMLU as a table", "ARC's own files", "BoolQ"],
)
def test_public_question_sets(tmp_path, record, question, answer):
    assert [m["content"] for m in conversations(written(tmp_path, record))[0].messages] == [question, answer]


def test_a_folder_as_save_to_disk_writes_it(tmp_path):
    for split, rows in (("train", ROWS), ("test", ROWS[:1])):
        (tmp_path / split).mkdir()
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(tmp_path / split / "data-00000-of-00001.arrow", table.schema) as writer:
            writer.write_table(table)
        for name in ("state.json", "dataset_info.json"):
            (tmp_path / split / name).write_text("{}")
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    (tmp_path / "README.md").write_text("# A dataset")
    assert taught(tmp_path) == [["No."], ["Yes."]]


def test_a_folders_splits_are_those_splits(command, tmp_path):
    (source,) = find_sources([str(CASES / "splits")])
    assert [Path(path).name for path in (*source.paths, *source.validation)] == ["train.jsonl", "valid.jsonl"]
    sizes = ["--width", 32, "--layers", 1, "--tokenizer", "bytes", "--steps", 1, "--model", "1m"]
    code, _, said = command("train", CASES / "splits", *sizes, "--out", tmp_path / "run")
    assert code == 0
    assert "the test split" in said
    assert "Read the validation split of" in said
    assert "the train split" in command("eval", tmp_path / "run", CASES / "splits")[2]


def test_a_folder_of_code_has_no_splits(tmp_path):
    for name in ("train.py", "test.py", "README.md"):
        (tmp_path / name).write_text(f"# {name}")
    assert len(find_sources([str(tmp_path)])[0].paths) == 3


def test_bare_quotes_merge_no_rows_in_silence(tmp_path, caplog):
    texts = ['"Best purchase this year', "Broke in a week", 'Too small at 13"', "Works well"]
    assert list(scan(CASES / "bare-quotes.tsv").documents()) == texts
    (tmp_path / "a.csv").write_text((CASES / "bare-quotes.tsv").read_text().replace("\t", ","))
    scan(tmp_path / "a.csv")
    assert "line 2: a quote joins lines" in caplog.text
    (tmp_path / "a.tsv").write_text((CASES / "bare-quotes.tsv").read_text() + "  \n")
    assert list(scan(tmp_path / "a.tsv").documents()) == texts
    (tmp_path / "a.tsv").write_text('"text"\t"label"\n"a\tb\nc"\t"x"\n')
    assert list(scan(tmp_path / "a.tsv").documents()) == ["a\tb\nc"]
    pd.DataFrame({"text": ['a "b"\nc', "d"], "label": "x"}).to_csv(tmp_path / "b.tsv", sep="\t", index=False)
    assert list(scan(tmp_path / "b.tsv").documents()) == ['a "b"\nc', "d"]


def test_text_with_a_templates_markers_gets_a_warning(caplog):
    scan(CASES / "already-templated.jsonl", columns="text=text")
    assert "<|im_start|>" in caplog.text
    assert '{"messages": [' in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>",
        "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n<eos>",
        "<|user|>\nQ</s>\n<|assistant|>\nA</s>\n",
        "<s>[INST] Q [/INST] A </s>",
    ],
)
def test_a_text_that_is_a_whole_conversation_in_a_template_gives_its_turns(tmp_path, text):
    assert conversations(written(tmp_path, {"text": text}))[0].messages == [turn("user", "Q"), turn("assistant", "A")]
    assert conversations(written(tmp_path, {"text": text}), columns="text=text") == [text]
    assert conversations(written(tmp_path, {"text": "As in " + text})) == ["As in " + text]


def test_a_cell_is_never_run(tmp_path):
    (tmp_path / "a.csv").write_text(f"messages\n\"[open('{tmp_path}/ran', 'w')]\"\n")
    with pytest.raises(InputError, match="not valid JSON"):
        scan(tmp_path / "a.csv")
    assert not (tmp_path / "ran").exists()


EXCHANGE = [turn("user", "Q"), turn("assistant", "A")]


@pytest.mark.parametrize(
    "value",
    [
        {"system": [{"type": "text", "text": "Be brief."}], "messages": EXCHANGE},
        {"documents": [{"text": "A source."}], "question": "Q", "answer": "A"},
        {"conversations": [{"messages": EXCHANGE}]},
        {"custom_id": "1", "body": {"model": "m", "messages": EXCHANGE}},
        EXCHANGE,
        [EXCHANGE],
    ],
    ids=["typed system", "a list of texts first", "wrapped", "a request", "turns alone", "lists of turns"],
)
def test_a_record_is_told_from_what_wraps_it(tmp_path, value):
    assert taught(written(tmp_path, value)) == [["A"]]
