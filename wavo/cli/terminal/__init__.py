"""What the commands read and print: the standard streams, messages, progress and live text."""
