"""The `compact` codec. docs/compact.md describes it, and docs/wire-format.md its frames."""
