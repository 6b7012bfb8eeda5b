"""Model files: GGUF, llama2.c and GPT-2 snapshots, all read as a `ModelFile`."""
