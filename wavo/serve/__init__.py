"""`wavo serve`: OpenAI's transcription APIs, Wyoming and a page, on wavo's public API alone."""
