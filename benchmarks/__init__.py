"""Each module measures one claim of docs/benchmarks.md, as a ratio within one run."""
