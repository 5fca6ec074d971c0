"""The benchmark of goodput under faults. docs/internals/performance.md has its method."""
