"""Folders and lists of recordings, of any size: what is still to do, doing it here or on Ray, and the report."""
