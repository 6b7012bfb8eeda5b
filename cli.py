"""Runs wavo from a checkout: python cli.py transcribe talk.wav"""

from wavo.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
