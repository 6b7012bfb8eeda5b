"""Tells who said what, by voice: embeddings of short windows, their clusters, and each word's best cluster."""
