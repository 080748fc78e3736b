"""The generation protocol, its local, vLLM and OpenAI-compatible backends, and their cache."""
