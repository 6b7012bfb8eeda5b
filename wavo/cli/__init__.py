"""The `wavo` command line: parsing, the commands, and what they print."""


def main(argv: list[str] | None = None) -> int:
    # The imports are inside the `try`, so that a Ctrl-C during one of them is caught too.
    try:
        from wavo.cli import interrupts

        with interrupts.caught():
            from wavo.cli import running

            return running.run(argv)
    except KeyboardInterrupt:
        return 130  # the shell's status for a program ended by SIGINT
