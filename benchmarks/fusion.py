"""Scoring caption-and-region pairs with VisualBERT base on the CPU: Chiasm with no flag, beside transformers.

    python benchmarks/fusion.py --json

Both have BERT base's pretrained layers, and score pairs of the same lengths, in turn. Ours reads its cache
and collates inside the timing; the peer is handed finished tensors, padded to the longest of each batch. It
runs in bf16 and in fp32, and the faster counts. `ratio_sorted` is against a peer that has sorted the pairs
by length first. Each turn of the peer's is an even sample of the batches in one of ours.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import workload
from transformers import VisualBertConfig, VisualBertModel

from chiasm.config import HardwareSettings
from chiasm.encoders import hub
from chiasm.encoders.bert import load_bert
from chiasm.models.sizes import PRESETS
from chiasm.nn.hardware import choose_hardware, has_native_bf16
from chiasm.objectives.match import Match, match_scores

BERT, SHAPE, BATCH = PRESETS["base"].text_encoder, workload.SHAPES["base"], 32
PAIRS_IF_EMULATED = 2  # Emulated bf16 would take longer than all the rest.

options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("--json", action="store_true")
options.add_argument("--pairs", type=int, default=512)
options.add_argument("--peer-batches", type=int, default=4, help=f"of {BATCH} pairs, in each round")
options.add_argument("--rounds", type=int, default=2)


class Ours:
    def __init__(self, lengths: workload.Lengths) -> None:
        hardware = choose_hardware(HardwareSettings(device="cpu"))
        stepper = workload.chiasm_stepper(lengths, SHAPE, BATCH, hardware)
        self.network, self.corpus = stepper.network.eval(), stepper.corpus
        pretrained = load_bert(hub.fetch(BERT, "text encoder")[0].parent, BERT).weights
        self.network.body.load_state_dict(pretrained, strict=False)
        self.network.heads[Match.head].weight.data.normal_(std=0.1)

    def __call__(self, count: int | None = None) -> torch.Tensor:
        pairs = self.corpus.own_pairs()[:count]
        return match_scores(self.network.read(self.network.heads[Match.head], self.corpus, pairs, len(pairs)))

    def exact(self, count: int) -> torch.Tensor:
        """The last use of this side."""
        self.network.hardware = replace(self.network.hardware, dtype=torch.float32, int8=False)
        return self(count)


class Peer:
    def __init__(self, dtype: torch.dtype) -> None:
        config = VisualBertConfig(
            visual_embedding_dim=workload.FEATURE_WIDTH, bos_token_id=None, eos_token_id=None
        )
        self.model = VisualBertModel.from_pretrained(BERT, config=config, dtype=dtype).eval()
        self.head = torch.nn.Linear(SHAPE.width, 2, dtype=dtype)

    def inputs(self, words: np.ndarray, regions: np.ndarray) -> dict[str, torch.Tensor]:
        text_mask, region_mask = (torch.arange(n.max()) < torch.tensor(n)[:, None] for n in (words, regions))
        return {
            "input_ids": torch.randint(4, workload.VOCABULARY, text_mask.shape),
            "attention_mask": text_mask.long(),
            "visual_embeds": torch.rand(*region_mask.shape, workload.FEATURE_WIDTH, dtype=self.model.dtype),
            "visual_attention_mask": region_mask.long(),
        }

    @torch.inference_mode()
    def __call__(self, batches: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        return torch.cat([match_scores(self.head(self.model(**each).pooler_output)) for each in batches])


def measure(args: argparse.Namespace) -> dict[str, object]:
    torch.manual_seed(0)
    lengths = workload.draw_lengths(args.pairs, adaptive=True)
    ours, peers = Ours(lengths), {"fp32": Peer(torch.float32), "bf16": Peer(torch.bfloat16)}
    native = has_native_bf16(ours.network.hardware.device)
    by_length = np.lexsort((lengths.words, lengths.regions)).reshape(-1, BATCH)
    as_given = np.arange(args.pairs).reshape(-1, BATCH)
    ways = {
        "transformers_fp32": ("fp32", as_given),
        "transformers_bf16": ("bf16", as_given if native else as_given[:, :PAIRS_IF_EMULATED]),
        "sorted": ("bf16" if native else "fp32", by_length),
    }
    stride = len(as_given) // args.peer_batches
    seconds, done = Counter(), Counter()
    for number in range(args.rounds + 1):  # The first warms up.
        turns = {"chiasm": ours}
        for name, (precision, batches) in ways.items():
            some = batches[number % stride :: stride][: None if number else 1]
            inputs = [peers[precision].inputs(lengths.words[each], lengths.regions[each]) for each in some]
            turns[name] = partial(peers[precision], inputs)
        for name, turn in turns.items():
            began = time.perf_counter()
            scores = turn()
            seconds[name] += (time.perf_counter() - began) * bool(number)
            done[name] += len(scores) * bool(number)
            if name == "chiasm":
                fast = scores
    exact = ours.exact(args.peer_batches * BATCH)
    fast, rates = fast[: len(exact)], {name: done[name] / seconds[name] for name in seconds}
    peer_rate = max(rates["transformers_fp32"], rates["transformers_bf16"])
    return {
        "native_bf16": native,
        "ratio_transformers": round(rates["chiasm"] / peer_rate, 2),
        "ratio_sorted": round(rates["chiasm"] / rates["sorted"], 2),
        "score_correlation_to_fp32": round(float(np.corrcoef(fast, exact)[0, 1]), 4),
        "largest_score_error_in_deviations": round(float((fast - exact).abs().max() / exact.std()), 3),
        "pairs_a_second": {name: round(rate, 2) for name, rate in rates.items()},
    }


def main() -> None:
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CHIASM_CACHE"] = scratch
        print(json.dumps(measure(args), indent=None if args.json else 2))


if __name__ == "__main__":
    main()
