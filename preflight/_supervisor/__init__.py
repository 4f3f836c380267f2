"""The process that owns the signals and the report, and the child that it watches."""
