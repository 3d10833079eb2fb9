"""Chiasm's pre-training step beside transformers' VisualBertForPreTraining. Runs offline, on CPU or CUDA.

    python benchmarks/train_step.py --json

Each side has a process of its own, for a true peak of memory, and they take turns batch by batch, so
that a change in the machine's speed falls on both. Both get the same precision, dropout, clipping,
fused AdamW and allocator settings. Ours reads its cache, collates and masks inside the timed step;
the peer is handed finished tensors.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np
import torch
import workload

from chiasm.config import HardwareSettings
from chiasm.nn.hardware import Hardware, choose_hardware
from chiasm.nn.linear import linear

WARM_UP = 4  # Both sides take this long to grow their heaps.
GROUPING_POOL = 6  # The length-grouped peer sorts this many times the timed pairs.

options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("--json", action="store_true")
options.add_argument("--device", default="auto")
options.add_argument("--size", default="base", choices=workload.SHAPES)
options.add_argument("--batch-size", type=int, default=64)
options.add_argument("--batches", type=int, default=8)


@cache
def hardware(device: str) -> Hardware:
    return choose_hardware(HardwareSettings(device=device))  # This also sets the allocator.


def timed(work: Callable[[], object], machine: Hardware) -> float:
    machine.synchronize()
    began = time.perf_counter()
    work()
    machine.synchronize()
    return time.perf_counter() - began


class Ours:
    def __init__(self, args: argparse.Namespace, adaptive: bool) -> None:
        shape, self.machine = workload.SHAPES[args.size], hardware(args.device)
        lengths = workload.draw_lengths(args.batches * args.batch_size, adaptive)
        self.stepper = workload.chiasm_stepper(lengths, shape, args.batch_size, self.machine)

    def step(self, number: int) -> float:
        return timed(lambda: self.stepper(number, workload.LEARNING_RATE), self.machine)

    def flops(self, number: int) -> float:
        return workload.step_flops(self.stepper, number)


class Peer:
    def __init__(self, args: argparse.Namespace, adaptive: bool) -> None:
        from transformers import VisualBertConfig, VisualBertForPreTraining

        shape, self.machine = workload.SHAPES[args.size], hardware(args.device)
        config = VisualBertConfig(
            vocab_size=workload.VOCABULARY,
            hidden_size=shape.width,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            intermediate_size=shape.inner_width,
            visual_embedding_dim=workload.FEATURE_WIDTH,
            hidden_dropout_prob=workload.DROPOUT,
            attention_probs_dropout_prob=workload.DROPOUT,
            bos_token_id=None,
            eos_token_id=None,
        )
        self.model = VisualBertForPreTraining(config).to(self.machine.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), workload.LEARNING_RATE, fused=True)
        pairs, by_batch = args.batches * args.batch_size, (-1, args.batch_size)
        same = workload.draw_lengths(pairs, adaptive)
        self.shuffled = list(zip(same.words.reshape(by_batch), same.regions.reshape(by_batch), strict=True))
        pool = workload.draw_lengths(GROUPING_POOL * pairs, adaptive)
        order = np.lexsort((pool.words, pool.regions)).reshape(by_batch)[GROUPING_POOL // 2 :: GROUPING_POOL]
        self.grouped = [(pool.words[batch], pool.regions[batch]) for batch in order]

    def step(self, number: int) -> float:
        return self._step(*self.shuffled[number % len(self.shuffled)])

    def grouped_step(self, number: int) -> float:
        return self._step(*self.grouped[number % len(self.grouped)])

    def _step(self, words: np.ndarray, regions: np.ndarray) -> float:
        text_mask, region_mask = (torch.arange(n.max()) < torch.tensor(n)[:, None] for n in (words, regions))
        ids = torch.randint(4, workload.VOCABULARY, text_mask.shape)
        labels = ids.where(text_mask & (torch.rand(ids.shape) < 0.15), -100)
        inputs = {
            "input_ids": ids,
            "attention_mask": text_mask.long(),
            "visual_embeds": torch.rand(*region_mask.shape, workload.FEATURE_WIDTH),
            "visual_attention_mask": region_mask.long(),
            "labels": torch.cat([labels, torch.full(region_mask.shape, -100)], 1),
            "sentence_image_labels": torch.randint(2, (len(words),)),
        }
        inputs = {name: tensor.to(self.machine.device) for name, tensor in inputs.items()}

        def step() -> None:
            with self.machine.autocast():
                loss = self.model(**inputs).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return timed(step, self.machine)


_side: Ours | Peer  # In a worker process, the one side that it holds.


def _build(kind: type[Ours | Peer], args: argparse.Namespace, adaptive: bool) -> None:
    global _side
    _side = kind(args, adaptive)


def _call(method: str, number: int) -> float:
    return getattr(_side, method)(number)


def _peak_gigabytes() -> float:
    if _side.machine.device.type == "cuda":
        return torch.cuda.max_memory_allocated(_side.machine.device) / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def product_rates(machine: Hardware, size: str) -> dict[str, float]:
    """FLOP/s of large products: by `torch.matmul`, and by the kernel that our linear layers use."""
    scale = 1 if machine.device.type == "cpu" else 4
    fewer = 16 if size == "tiny" else 1  # That size only shows that the benchmark runs.
    rates = {}
    for number, (rows, inner, columns) in enumerate(
        [(2048, 2048, 2048), (3200, 768, 3072), (3200, 3072, 768)]
    ):
        left = torch.randn(scale * rows // fewer, scale * inner).to(machine.device, machine.dtype)
        right = torch.randn(scale * columns, scale * inner).to(machine.device, machine.dtype)
        products = {
            "matmul": partial(torch.matmul, left, right.T),
            "kernel": partial(linear, left, right, right.new_zeros(len(right))),
        }
        for name, product in products.items():
            with machine.autocast():
                seconds = [timed(product, machine) for _ in range(7)][2:]
            rates[f"{name} {number}"] = 2 * left.numel() * len(right) / float(np.mean(seconds))
    return rates


def compare(args: argparse.Namespace, adaptive: bool) -> dict[str, float]:
    """Means for one batch."""
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, _build, (Ours, args, adaptive)) as ours,
        ProcessPoolExecutor(1, spawn, _build, (Peer, args, adaptive)) as peer,
    ):
        rounds = []
        # The warm-up takes other batches than the timed ones, whose shapes are then new to us.
        for number in (*range(args.batches, args.batches + WARM_UP), *range(args.batches)):
            turns = {"ours": (ours, "step"), "flops": (ours, "flops"), "peer": (peer, "step")}
            if adaptive:
                turns["grouped"] = (peer, "grouped_step")
            done = {name: side.submit(_call, call, number).result() for name, (side, call) in turns.items()}
            rounds.append(done | product_rates(hardware(args.device), args.size))
            print({name: f"{value:.3g}" for name, value in done.items()}, file=sys.stderr)
        means = {name: float(np.mean([each[name] for each in rounds[WARM_UP:]])) for name in rounds[0]}
        peaks = {"ours_gb": ours.submit(_peak_gigabytes), "peer_gb": peer.submit(_peak_gigabytes)}
        return means | {name: peak.result() for name, peak in peaks.items()}


def main() -> None:
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"CHIASM_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        both = {"adaptive": compare(args, adaptive=True), "fixed": compare(args, adaptive=False)}
    figures = {"ratio_grouped": both["adaptive"]["grouped"] / both["adaptive"]["ours"]}
    for name, means in both.items():
        ceiling = max(rate for key, rate in means.items() if key.startswith("matmul"))
        fastest = max(rate for key, rate in means.items() if key.startswith(("matmul", "kernel")))
        figures |= {
            f"ratio_{name}": means["peer"] / means["ours"],
            f"seconds_{name}": means["ours"],
            f"peer_seconds_{name}": means["peer"],
            f"peak_gb_{name}": means["ours_gb"],
            f"peer_peak_gb_{name}": means["peer_gb"],
            f"ceiling_gflops_{name}": ceiling / 1e9,
            f"ceiling_share_{name}": means["flops"] / means["ours"] / ceiling,
            f"fastest_kernel_share_{name}": means["flops"] / means["ours"] / fastest,
        }
    result = {name: round(value, 3) for name, value in figures.items()}
    described = {"hardware": str(hardware(args.device)), "torch": torch.__version__, "size": args.size}
    if args.json:
        print(json.dumps(result | described))
    else:
        print("\n".join(f"{name:<31}{value}" for name, value in (result | described).items()))


if __name__ == "__main__":
    main()
