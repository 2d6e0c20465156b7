"""llamasup: one OpenAI-compatible endpoint in front of llama.cpp."""

__version__ = "0.1.0"
