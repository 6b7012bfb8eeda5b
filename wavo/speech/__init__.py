"""From a recording or a microphone to a transcript."""
