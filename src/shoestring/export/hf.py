"""A checkpoint's weights as a Hugging Face folder. The weight files are links, and cost no space."""

from pathlib import Path

from shoestring.data.tokenizer import Tokenizer
from shoestring.models.hf_config import to_hf_config
from shoestring.models.llama import LlamaConfig
from shoestring.runs.files import link_or_copy, write_json, write_text
from shoestring.store.tensor_files import read_header

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"


def write_hf_folder(folder: Path, weight_files: list[Path], config: LlamaConfig, tokenizer: Tokenizer) -> None:
    """The config goes first and comes back last, so no tool opens a folder that is half written."""
    folder.mkdir(exist_ok=True)
    for old in (folder / CONFIG, folder / INDEX, folder / SINGLE, *folder.glob("model-*-of-*.safetensors")):
        old.unlink(missing_ok=True)
    count, weight_map, size = len(weight_files), {}, 0
    for number, file in enumerate(weight_files, 1):
        name = SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        link_or_copy(file, folder / name)
        for spec in read_header(file):
            weight_map[spec.name], size = name, size + spec.nbytes
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    write_text(folder / "tokenizer.json", tokenizer.json)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(("bos_token", "eos_token", "pad_token"), tokenizer.end),
            "model_max_length": config.seq,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    )
    ids = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_id)
    write_json(folder / "generation_config.json", ids | {"pad_token_id": tokenizer.end_id})
    write_json(folder / CONFIG, to_hf_config(config) | ids)
