"""The `compact` codec. docs/compact.md describes it and its frames."""
