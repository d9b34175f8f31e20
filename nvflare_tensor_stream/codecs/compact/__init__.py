"""The `compact` codec and its compiled loops. Start at `codec.py`.

docs/lossy-codecs.md describes the codec, and docs/wire-format.md its frames.
"""
