"""From a model's name to its file: the catalog, downloads, kept conversions and their removal."""
