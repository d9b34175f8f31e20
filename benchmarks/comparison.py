"""The cost of comparing a site's model with the job's, on a 4 GiB base: python -m benchmarks.comparison"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import peft
import torch
import transformers

from nvflare_tensor_stream.checkpoint import adapters
from nvflare_tensor_stream.checkpoint.files import read_checkpoint
from nvflare_tensor_stream.checkpoint.request import StartRequest
from nvflare_tensor_stream.checkpoint.start import read_start
from nvflare_tensor_stream.checkpoint.weights import MappedWeights
from nvflare_tensor_stream.models.binding import AdaptedModel
from nvflare_tensor_stream.models.comparison import compare
from nvflare_tensor_stream.models.watch import ModelWatch
from nvflare_tensor_stream.wire.description import ModelSource
from nvflare_tensor_stream.wire.message import encode

from .harness import MIB, anonymous_bytes, main, verdict

LORA = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": "all-linear"}
ROUNDS = 5


def _cost(label: str, work: Callable[[], object], folder: Path) -> tuple[float, float]:
    """Returns the seconds and the MiB that some work takes, with the base's files not in the page cache."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    peaks, ended = [anonymous_bytes(os.getpid())], threading.Event()

    def watch() -> None:
        while not ended.wait(0.005):
            peaks.append(anonymous_bytes(os.getpid()))

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    ended.set()
    print(f"{label}: {seconds:.2f} s, {(mib := (max(peaks) - peaks[0]) / MIB):.0f} MiB", flush=True)
    return seconds, mib


def _write_base(folder: Path) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 30, "num_attention_heads": 32}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)


def adapter() -> list[bool]:
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as name:
        _write_base(folder := Path(name, "base"))
        scratch = Path(name, "scratch")
        start = read_start(folder, ModelSource(str(folder)), scratch, StartRequest(lora=LORA))
        base = MappedWeights.of(read_checkpoint(folder, scratch, as_numpy=False))
        total, described = sum(tensor.nbytes for tensor in base.values()), len(encode(start.description))
        print(f"a base of {total / MIB:.0f} MiB, and a description of {described >> 10} KiB")
        server = _cost("the server's sample", lambda: adapters.sample_base(base, (), start.places), folder)

        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        binding = AdaptedModel(peft.get_peft_model(model, peft.get_peft_config(LORA)))

        def check() -> None:
            if why := compare(binding, start.description, start.places, lambda _: False):
                raise RuntimeError(f"the model was not compared: {why}")
            for _ in range(ROUNDS):
                ModelWatch(binding, start.places, (), lambda _: False).check_base()

        site = _cost(f"a site's comparison, and its watch over {ROUNDS} rounds", check, folder)
    return [
        verdict("seconds in all", server[0] + site[0], at_most=2),
        verdict("MiB at either end", max(server[1], site[1]), at_most=100),
    ]


if __name__ == "__main__":
    sys.exit(main(__doc__, adapter))
