"""GGUF, for llama.cpp and Ollama. Only this folder imports the `gguf` package."""
