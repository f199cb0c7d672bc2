"""What llama.cpp's converter reads of a SentencePiece tokenizer, in place of tokenizer.json."""

import json
import shutil
from pathlib import Path

from shoestring.models.saved import ModelFiles
from shoestring.system.files import read_json, write_json


def add_sentencepiece(folder: Path, saved: ModelFiles) -> None:
    """Copy tokenizer.model into an exported folder. It lacks the added tokens, so tokenizer_config.json lists those."""
    if not (file := saved.sentencepiece_file):
        return
    shutil.copyfile(file, folder / file.name)
    added = {str(token.pop("id")): token for token in json.loads(saved.tokenizer.json)["added_tokens"]}
    config_file = folder / "tokenizer_config.json"
    write_json(config_file, (read_json(config_file) or {}) | {"added_tokens_decoder": added})
