"""Layers, the decoder and the token loop, and the tape of ops under them."""
