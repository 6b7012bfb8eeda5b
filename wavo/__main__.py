try:
    from wavo.cli import main
except KeyboardInterrupt:
    raise SystemExit(130) from None  # a shell's status for Ctrl-C
raise SystemExit(main())
