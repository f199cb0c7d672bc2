"""Reading models from GGUF files, and finding them in the Ollama store."""
