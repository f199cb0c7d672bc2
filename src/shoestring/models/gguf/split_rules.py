"""The rules by which byte-level tokenizers split text. llama.cpp has them built in, and a file names one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from shoestring.data.tokenizers.tokenizer import SPLIT_RULE

_DIGIT = r"\p{N}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# The letters that count as upper case, and as lower case. llama.cpp knows the case of ASCII letters only.
_ASCII_CASES = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(cases: tuple[str, str], ending: str, number: str) -> str:
    upper, lower = cases
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _tekken(cases: tuple[str, str]) -> str:
    return _by_case(cases, "", _DIGIT)


def _gpt_4o(cases: tuple[str, str]) -> str:
    return _by_case(cases, f"{_CONTRACTION}?", r"\p{N}{1,3}")


@dataclass(frozen=True)
class SplitRule:
    names: tuple[str, ...]  # in tokenizer.ggml.pre; the first is written
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    ignore_merges: bool = False  # for a piece that is a token
    adds_bos: bool = False  # unless the file says otherwise
    # The pattern in the model's tokenizer.json, where llama.cpp only comes close to it. These vocabularies have a merge
    # for every token, so they are published with and without `ignore_merges`.
    published: str | None = None

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        """Spelled as in the tokenizer.json of published models."""
        ends_in_gpt2 = self.patterns[-1] == _GPT2
        steps: list[pre_tokenizers.PreTokenizer] = []
        for pattern in self.patterns[:-1] if ends_in_gpt2 else self.patterns:
            if pattern == _DIGIT:
                steps.append(pre_tokenizers.Digits(individual_digits=True))
            else:
                steps.append(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=ends_in_gpt2))
        return pre_tokenizers.Sequence(steps)


_RULES = (
    SplitRule(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"),
        (_LLAMA3,),
        ignore_merges=True,
        adds_bos=True,
    ),
    SplitRule(("dbrx", "smaug-bpe"), (_LLAMA3,)),
    SplitRule(("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"), (_QWEN2,)),
    SplitRule(("qwen35",), (SPLIT_RULE,)),
    SplitRule(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), (_DIGIT, _GPT2)),
    SplitRule(("gpt-2", "mpt", "olmo", "mellum", "trillion", "granite-docling"), (_GPT2,)),
    # Older builds of llama.cpp take "pixtral" for Llama 3's rule, which is not the model's. All agree on "tekken".
    SplitRule(
        ("tekken", "pixtral"), (_tekken(_ASCII_CASES),), ignore_merges=True, adds_bos=True, published=_tekken(_CASES)
    ),
    SplitRule(("gpt-4o", "llama4"), (_gpt_4o(_ASCII_CASES),), published=_gpt_4o(_CASES)),
    SplitRule(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)),
    SplitRule(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)
SPLIT_RULES = {name: rule for rule in _RULES for name in rule.names}


def rule_of(steps: Sequence[dict[str, Any]], *, ignore_merges: bool) -> SplitRule | None:
    """`steps` are those of the `pre_tokenizer` in a tokenizer.json."""
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [_GPT2] if step.get("use_regex", True) else []
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex"))
        elif step.get("individual_digits"):
            patterns.append(_DIGIT)
        else:
            return None
    for rule in _RULES:
        if patterns == [rule.published] or (tuple(patterns), ignore_merges) == (rule.patterns, rule.ignore_merges):
            return rule
    return None
