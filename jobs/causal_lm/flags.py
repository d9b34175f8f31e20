"""The arguments that `job.py` gives a site's script."""

import argparse
from urllib.parse import unquote

parser = argparse.ArgumentParser()
# Paths come percent-encoded, because NVFlare splits a script's arguments at every space.
parser.add_argument("--model", type=unquote)
parser.add_argument("--data", type=unquote)
parser.add_argument("--dtype")
parser.add_argument("--result-dtype")
parser.add_argument("--learning-rate", type=float)
for flag in ("--train-layers", "--lora", "--clients", "--steps", "--batch-size", "--length", "--seed"):
    parser.add_argument(flag, type=int)
