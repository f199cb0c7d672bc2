"""GGUF files for llama.cpp, and their Modelfile for Ollama."""
