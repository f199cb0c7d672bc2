"""A reward for answers that are JSON objects: --reward examples/slots_reward.py:slots

It gives partial credit, so nearly every group of answers has a better and a worse one to learn from.
"""

import json


def _entries(text: str) -> set[tuple[str, str]]:
    try:
        value = json.loads(text)
    except ValueError:
        return set()
    return {(key, json.dumps(item)) for key, item in value.items()} if isinstance(value, dict) else set()


def slots(completions: list[str], completion: list[str], **_: object) -> list[float]:
    """The share of the expected entries that are there. `completion` is the data's column of expected answers.

    A wrong entry costs no more than a missing one. If it did, the model would learn to say as little as it can.
    """
    pairs = [(_entries(found), _entries(wanted)) for found, wanted in zip(completions, completion, strict=True)]
    return [len(found & wanted) / max(1, len(found), len(wanted)) for found, wanted in pairs]
