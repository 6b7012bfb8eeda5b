"""The sample recording, shipped in the wheel as wavo.assets for `wavo bench`."""
