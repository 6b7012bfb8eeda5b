"""From tokens to segments: timed words, stitching across chunks, annotation, and sentences."""
