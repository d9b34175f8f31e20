"""A site's text, cut into blocks of tokens."""

import codecs
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from nvflare_tensor_stream.data import InfiniteDataLoader, train_validation_split

_HELD_OUT_BLOCKS = 32


class Endless(IterableDataset):
    """Yields shuffled blocks for ever. Each round goes on where the last stopped, though the Trainer starts afresh."""

    def __init__(self, blocks: Subset) -> None:
        self._blocks = InfiniteDataLoader(DataLoader(blocks, batch_size=None, shuffle=True))

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            yield next(self._blocks)


def as_batch(blocks: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.stack(blocks))


def site_index(name: str, sites: int) -> int:
    """Returns a site's index, which is 0 for "site-1". A name that ends in no number is hashed."""
    number = re.search(r"\d+$", name)
    return (int(number.group()) - 1 if number else zlib.crc32(name.encode())) % sites


def documents(folder: str | None, site: str, sites: int) -> list[str]:
    """Returns the texts of the site's files in `folder`, or with no folder its share of Python's language reference."""
    if folder is None:
        from pydoc_data.topics import topics

        # Topics quote each other, so paragraphs are made unique: none may be both trained on and held out.
        paragraphs = list(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))
        index, count = site_index(site, sites), len(paragraphs)
        return ["\n\n".join(paragraphs[count * index // sites : count * (index + 1) // sites])]
    return [_read(path) for path in text_files(folder, site)]


def text_files(folder: str, site: str) -> list[Path]:
    """Returns the .txt and .md files below FOLDER/SITE, or if that does not exist, the ones in FOLDER itself."""
    own = Path(folder, site)
    # FOLDER's other subfolders are not searched, since they may hold other sites' text.
    paths = own.rglob("*") if own.is_dir() else Path(folder).glob("*")
    files = sorted(p for p in paths if p.is_file() and p.suffix.lower() in (".txt", ".md") and p.name[0] != ".")
    if not files:
        raise ValueError(f"{site} has no text: expected .txt or .md files in {own} or {folder}")
    return files


def token_blocks(texts: list[str], tokenizer, length: int) -> tuple[Subset, Subset]:
    """Returns the blocks to train on, and the held-out blocks: a tenth of all, but at least one and at most 32."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = torch.cat(
        [torch.tensor(tokenizer(text, verbose=False).input_ids + end, dtype=torch.long) for text in texts]
    )
    count = len(tokens) // length
    if count < 2:
        raise ValueError(f"the text has {len(tokens)} tokens, and two blocks of {length} are needed; add text")
    blocks = tokens[: count * length].view(count, length)
    return train_validation_split(blocks, validation_size=min(max(count // 10, 1), _HELD_OUT_BLOCKS), random_seed=0)


def _read(path: Path) -> str:
    utf16 = path.read_bytes()[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        text = path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is neither UTF-8 nor UTF-16 text; save it as UTF-8 ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path} has NULs, as UTF-32 does, or UTF-16 without a byte order mark; save it as UTF-8")
    return text
