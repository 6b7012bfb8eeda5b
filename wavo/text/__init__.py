"""Tokenizers, sampling, chat and text generation."""
