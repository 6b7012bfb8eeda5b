"""From audio to chunks: decoding ahead, voice activity detection (VAD), and cutting at pauses."""
