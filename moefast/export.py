from moefast.cli.export import main

if __name__ == "__main__":
    raise SystemExit(main())
