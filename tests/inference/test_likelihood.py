"""Multiple choice in `eval`, and the model type for lm-eval."""

import json

import pytest
import torch
import transformers
from support import prose
from support.published import publish, their_logits

import shoestring

ROWS = [
    {"query": f"Question: {prose(30, n)}?", "choices": [prose(4 + 5 * k, n + k) for k in range(4)], "gold": n % 4}
    for n in range(24)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    publish(folder / "model", "gpt2")
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


def test_multiple_choice_is_scored_by_each_choices_likelihood(command, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def log_prob(query, choice):
        start = len(tokenizer.encode(f"{query}\nAnswer:"))
        ids = tokenizer.encode(f"{query}\nAnswer: {choice.strip()}")
        return their_logits(model, ids).log_softmax(1)[range(start - 1, len(ids) - 1), ids[start:]].sum()

    log_probs = torch.tensor([[log_prob(row["query"], choice) for choice in row["choices"]] for row in ROWS])
    lengths = torch.tensor([[len(choice.strip()) for choice in row["choices"]] for row in ROWS])
    gold = torch.tensor([row["gold"] for row in ROWS])
    found = json.loads(command("eval", folder / "model", folder / "a.jsonl", "--json")[1])
    assert found["accuracy"] == pytest.approx((log_probs.argmax(1) == gold).double().mean())
    assert found["accuracy_normalized"] == pytest.approx(((log_probs / lengths).argmax(1) == gold).double().mean())
    assert found["loss"] * found["tokens"] == pytest.approx(-float(log_probs[range(24), gold].sum()), rel=1e-4)
    assert "Accuracy, by length" in command("eval", folder / "model", folder / "a.jsonl")[1]


def test_other_layouts_score_alike_and_a_mixture_is_refused(command, folder, tmp_path):
    lines = [",".join(map(json.dumps, ["question", *"ABCD", "answer"]))]
    for row in ROWS:
        cells = [row["query"].removeprefix("Question: "), *row["choices"], "ABCD"[row["gold"]]]
        lines.append(",".join(f'"{cell}"' for cell in cells))
    (tmp_path / "a.csv").write_text("\n".join(lines), encoding="utf-8")
    with shoestring.load(folder / "model") as model:
        assert model.evaluate(tmp_path / "a.csv") == model.evaluate(folder / "a.jsonl")
    (tmp_path / "b.jsonl").write_text(json.dumps(ROWS[0]) + '\n{"question": "a", "answer": "b"}\n')
    code, _, said = command("eval", folder / "model", tmp_path / "b.jsonl")
    assert (code, "line 2 has no choices" in said) == (2, True)


@pytest.mark.slow
def test_lm_eval_gets_what_its_own_transformers_model_gives(folder):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import shoestring.lm_eval  # noqa: F401

    ours = get_model("shoestring").create_from_arg_string(f"pretrained={folder / 'model'}", {"batch_size": 1})
    theirs = get_model("hf")(str(folder / "model"), device="cpu", dtype="float32")

    def both(kind, *arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return (getattr(model, kind)(requests) for model in (ours, theirs))

    options = {"until": ["e", "\n"], "max_gen_toks": 20, "do_sample": False}
    found, expected = both("generate_until", *((prose(20, seed), options) for seed in range(5)))
    assert found == expected
    pairs = [("The cat", " sees"), ("", "A dog"), (prose(2000), " today."), (prose(20, 1), found[1] or "a")]
    found, expected = both("loglikelihood", *pairs)
    assert [each[0] for each in found] == pytest.approx([each[0] for each in expected], rel=1e-4)
    assert [each[1] for each in found] == [each[1] for each in expected]
    found, expected = both("loglikelihood_rolling", (prose(3000),), ("A dog.",))
    assert found == pytest.approx(expected, rel=1e-4)
