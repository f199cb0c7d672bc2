"""llama.cpp's architectures, a file for each. Reading and writing GGUF both go by their tables."""

from dataclasses import replace

from shoestring.models.gguf.architectures.bert import BERT
from shoestring.models.gguf.architectures.gemma.gemma2 import GEMMA2
from shoestring.models.gguf.architectures.gemma.gemma3 import GEMMA3
from shoestring.models.gguf.architectures.gemma.gemma4 import GEMMA4
from shoestring.models.gguf.architectures.gpt2 import GPT2
from shoestring.models.gguf.architectures.gpt_oss import GPT_OSS
from shoestring.models.gguf.architectures.granite.granite import GRANITE
from shoestring.models.gguf.architectures.granite.granitehybrid import GRANITE_HYBRID
from shoestring.models.gguf.architectures.lfm2 import LFM2
from shoestring.models.gguf.architectures.llama import LLAMA
from shoestring.models.gguf.architectures.mistral3 import MISTRAL3
from shoestring.models.gguf.architectures.phi3 import PHI3
from shoestring.models.gguf.architectures.qwen.qwen2 import QWEN2
from shoestring.models.gguf.architectures.qwen.qwen2moe import QWEN2_MOE
from shoestring.models.gguf.architectures.qwen.qwen3 import QWEN3
from shoestring.models.gguf.architectures.qwen.qwen3moe import QWEN3_MOE
from shoestring.models.gguf.architectures.qwen.qwen35 import QWEN35
from shoestring.models.gguf.architectures.qwen.qwen35moe import QWEN35_MOE
from shoestring.models.gguf.architectures.smollm3 import SMOLLM3
from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import Architecture, NotInLlamaCpp, Options
from shoestring.models.gguf.table.header import Header

ARCHITECTURES = (
    *(LLAMA, MISTRAL3, SMOLLM3, PHI3, LFM2, GPT_OSS, GPT2, BERT),
    *(GEMMA2, GEMMA3, GEMMA4),
    *(GRANITE, GRANITE_HYBRID),
    *(QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE, QWEN35, QWEN35_MOE),
)


def architecture_for(options: Options) -> Architecture:
    """The one that a model is written in."""
    for architecture in ARCHITECTURES:
        if options["model_type"] in architecture.model_types and architecture.applies(options):
            return architecture
    raise NotInLlamaCpp(f"the type {options['model_type']}")


def architecture_of(file: GgufFile) -> Architecture:
    for architecture in ARCHITECTURES:
        if file.architecture in (architecture.name, architecture.name_in_ollama):
            return architecture
    raise Header(file).unsupported(f"the architecture {file.architecture!r}")


def in_llama_cpps_terms(file: GgufFile) -> GgufFile:
    """The file with the metadata that llama.cpp's converter would have written in place of Ollama's."""
    return replace(file, metadata=file.metadata.with_values(architecture_of(file).from_ollama(file)))
