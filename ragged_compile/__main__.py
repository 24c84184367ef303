"""`python -m ragged_compile` is the `ragged-compile` command."""

from ragged_compile.cli.main import main

raise SystemExit(main())
