from chunkwright.cli.main import main

raise SystemExit(main())
