from wavo.cli import main

raise SystemExit(main())
