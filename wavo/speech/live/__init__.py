"""Live transcription: a stream that the caller feeds, and a listener that feeds one from a microphone."""
