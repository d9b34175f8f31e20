"""A classifier, a site's data, and the training loop.

Without data of their own, the sites share the handwritten digits in the folder beside this file. CREDIT.txt there says
whose they are.
"""

import argparse
import os
import re
import zlib
from pathlib import Path
from urllib.parse import unquote

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from nvflare_tensor_stream.data import (
    InfiniteDataLoader,
    load_tensor_from_file,
    save_to_json,
    train_validation_test_split,
)

HERE = Path(__file__).resolve().parent
VALIDATION, TEST = 0.1002, 0.1  # shares of the samples: 180 and 179 of the digits, a fifth together


class Net(nn.Sequential):
    def __init__(self, seed: int = 0, features: int = 64, hidden: int = 256, classes: int = 10) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            layers = nn.Linear(features, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, classes)
            super().__init__(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    # A path comes percent-encoded, because NVFlare splits a script's arguments at every space.
    parser.add_argument("--data", type=unquote, help="features and labels in DIR/SITE_NAME, or else in DIR")
    parser.add_argument("--features", type=int, default=64, help="values in a sample")
    parser.add_argument("--hidden", type=int, default=256, help="the width of the two hidden layers")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--sites", type=int, default=2, help="how many sites share the digits")
    parser.add_argument("--steps", type=int, default=100, help="batches a round")
    parser.add_argument("--learning-rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def site_splits(args: argparse.Namespace, site: str) -> tuple[Subset, Subset, Subset]:
    """Returns the samples that this site trains, validates and tests on."""
    if args.data:
        folder = Path(os.path.expanduser(args.data))
        return split(*read_samples(folder / site if (folder / site).is_dir() else folder, args.features, args.classes))
    train, validation, test = load_splits(args.features, args.classes)
    return site_share(train, site_index(site, args.sites), args.sites), validation, test


def load_splits(features: int = 64, classes: int = 10) -> tuple[Subset, Subset, Subset]:
    """Returns all the bundled digits, split into training, validation and test sets."""
    pixels, labels = read_samples(HERE / "digits", features, classes)
    return split(pixels / 8 - 1, labels)


def split(samples: torch.Tensor, labels: torch.Tensor) -> tuple[Subset, Subset, Subset]:
    return train_validation_test_split(TensorDataset(samples, labels), VALIDATION, TEST, random_seed=0)


def read_samples(folder: Path, features: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Reads and checks a folder's samples. Returns a row of floats and a class for each sample."""
    samples_file, labels_file = find_file(folder, "features"), find_file(folder, "labels")
    samples, labels = load_tensor_from_file(samples_file), load_tensor_from_file(labels_file)
    if samples.ndim < 2 or len(samples) * TEST < 1:
        raise ValueError(
            f"{samples_file} has the shape {tuple(samples.shape)}; expected a row each for 10 or more samples"
        )
    samples = samples.flatten(1).float()
    if samples.shape[1] != features:
        raise ValueError(
            f"{samples_file} has {samples.shape[1]} values a sample, and the model takes {features}; set the job's "
            f"features to {samples.shape[1]}"
        )
    if not samples.isfinite().all():
        row = int(samples.isfinite().all(dim=1).logical_not().nonzero()[0])
        raise ValueError(f"{samples_file} has a value that is not finite, first in row {row}")
    if labels.shape not in ((len(samples),), (len(samples), 1)):
        raise ValueError(
            f"{labels_file} has the shape {tuple(labels.shape)}; expected one class for each of the {len(samples)} "
            f"samples in {samples_file.name}"
        )
    labels = labels.flatten().double()
    if len(wrong := labels[~torch.isin(labels, torch.arange(classes).double())]):
        raise ValueError(
            f"{labels_file} has the label {float(wrong[0]):g}; expected whole numbers from 0 to {classes - 1}. For "
            "more, raise the job's classes"
        )
    return samples, labels.long()


def find_file(folder: Path, stem: str) -> Path:
    files = sorted(path for path in folder.glob("*") if path.stem.lower() == stem)
    if len(files) != 1:
        found = " and ".join(file.name for file in files) or "none"
        raise ValueError(f"expected one file such as {folder / stem}.npy, and there is {found}")
    return files[0]


def site_index(name: str, sites: int) -> int:
    """Returns a site's index, which is 0 for "site-1". A name that ends in no number is hashed."""
    number = re.search(r"\d+$", name)
    return (int(number.group()) - 1 if number else zlib.crc32(name.encode())) % sites


def site_share(train: Dataset, index: int, sites: int) -> Subset:
    """Returns one site's images. Later sites get more, and each site has four times its share of some digits."""
    labels, site = train[:][1].unsqueeze(1), torch.arange(sites)
    weights = (1 + 2 * site / sites) * torch.where((labels - site) % min(sites, 10) == 0, 4, 1)
    owners = torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(0)).flatten()
    owners[:sites] = site  # gives every site at least one image
    return Subset(train, (owners == index).nonzero().flatten().tolist())


def endless_batches(share: Dataset) -> InfiniteDataLoader:
    return InfiniteDataLoader(DataLoader(share, batch_size=32, shuffle=True))


def train(model: nn.Module, batches: InfiniteDataLoader, steps: int, learning_rate: float) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=0.9)
    for _ in range(steps):
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, held_out: Dataset) -> dict[str, float]:
    images, labels = held_out[:]
    logits = model(images)
    return {
        "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
        "loss": nn.functional.cross_entropy(logits, labels).item(),
    }


def save_test_figures(round: int, test: Dataset, received: dict, trained: dict) -> None:
    """Saves the test figures in the site's app folder, where they stay. Each round replaces the last round's."""
    figures = {"round": round, "samples": len(test), "global_model": received, "own_model": trained}
    save_to_json(figures, HERE.parent / "test_figures.json")
