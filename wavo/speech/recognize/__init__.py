"""From a chunk to its words: requests to the engine, fallbacks, language identification and key terms."""
