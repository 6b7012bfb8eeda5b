"""Model files: reading, converting, naming and fetching them."""
