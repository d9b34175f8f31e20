"""The model, the data and the training loop for scikit-learn's handwritten digits.

The 1,797 images are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, in the UCI Machine
Learning Repository. They ship with scikit-learn, so nothing is downloaded.
"""

import re
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from nvflare_tensor_stream.data import InfiniteDataLoader, train_validation_split


class Net(nn.Sequential):
    def __init__(self, seed: int = 0) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            super().__init__(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def load_splits() -> tuple[Subset, Subset]:
    """The training images, and the fifth that no site trains on."""
    from sklearn.datasets import load_digits  # here, because the server imports this file only for the model

    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 8 - 1, dtype=torch.float32), torch.tensor(labels))
    return train_validation_split(dataset, validation_fraction=0.2, random_seed=0)


def site_index(name: str, sites: int) -> int:
    """Counts from 0 for "site-1". A name that ends in no number is hashed."""
    number = re.search(r"\d+$", name)
    return (int(number.group()) - 1 if number else zlib.crc32(name.encode())) % sites


def site_share(train: Dataset, index: int, sites: int) -> Subset:
    """Later sites get more images, and each site has four times its share of some digits."""
    labels, site = train[:][1].unsqueeze(1), torch.arange(sites)
    weights = (1 + 2 * site / sites) * torch.where((labels - site) % min(sites, 10) == 0, 4, 1)
    owners = torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(0)).flatten()
    owners[:sites] = site  # so that no site is left with nothing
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
