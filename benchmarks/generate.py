"""Beam search: Chiasm's cached decoder, against itself with no cache and against transformers' GIT.

    python benchmarks/generate.py [--photos 4] [--json]

All have GIT base's text decoder with random weights, a prefix of 198 tokens, and outputs of one fixed
length. Ours is Oscar, whose probe makes two tokens of each step. No side has an image encoder: GIT's is
cut to its patch embedding. They take turns, and each time is the least of its rounds.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch
from transformers import GitConfig, GitForCausalLM
from uncached import UncachedPen
from workload import TAGS, VOCABULARY, Lengths, chiasm_stepper

from chiasm.config import Settings
from chiasm.data.labels import LabelSet
from chiasm.encoders.lexicon import END, Lexicon
from chiasm.nn.blocks import StackShape
from chiasm.nn.constraints import Demand
from chiasm.nn.decoding import Search, decode
from chiasm.nn.hardware import Hardware, choose_hardware
from chiasm.objectives.writer import WRITER, Tables, Writer
from chiasm.tasks.generate import Generate
from chiasm.tasks.required_words import Speller

SHAPE = StackShape(width=768, layers=6, heads=12, inner_width=3072)
PREFIX = 198  # GIT's 197 image tokens and its first word


def chiasm_sides(photos: int, settings: Settings, hardware: Hardware) -> dict[str, Callable[[], list[int]]]:
    """Each gives the number of tokens that it chose for each photo."""
    regions = np.full(photos, PREFIX - TAGS - 2)
    stepper = chiasm_stepper(Lengths(np.full(photos, 2), regions), SHAPE, photos, hardware, "oscar")
    network, corpus = stepper.network, stepper.corpus
    lexicon = Lexicon.of_word_pieces(corpus.tokenizer)
    network.heads[WRITER] = head = Writer(network.body, lexicon.pieces).to(hardware.device)
    head.bias.data[END] = -1e4
    task = Generate(settings, LabelSet(pieces=lexicon.pieces), network.body.offers)
    [writing] = task.objectives()

    def cached() -> list[int]:
        return [1 + len(each["output"].split()) for each in task.predict(network, corpus)]

    def uncached() -> list[int]:
        samples = corpus.samples([writing.prefix(corpus, row) for row in range(photos)])
        with network.inferring():
            tables, search = Tables(network), Search(settings.max_tokens, settings.beams)
            pen, alphabet = UncachedPen(network, tables, samples), Speller(lexicon, tables).alphabet
            return [1 + len(each.tokens) for each in decode(pen, alphabet, search, [Demand()] * photos)]

    return {"chiasm": cached, "uncached": uncached}


def git_side(photos: int, settings: Settings, hardware: Hardware) -> Callable[[], list[int]]:
    config = GitConfig(vision_config={"num_hidden_layers": 0}, vocab_size=VOCABULARY)
    assert (config.hidden_size, config.num_hidden_layers) == (SHAPE.width, SHAPE.layers)
    model = GitForCausalLM(config).to(hardware.device, hardware.dtype).eval()
    pixels = torch.randn(photos, 3, 224, 224).to(hardware.device, hardware.dtype)
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], settings.max_tokens + 1)

    def generate() -> list[int]:
        ids = model.generate(pixel_values=pixels, num_beams=settings.beams, use_cache=True, **lengths)
        return [len(each) - 1 for each in ids.tolist()]

    return generate


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--photos", type=int, default=4, help="In the batch.")
    options.add_argument("--tokens", type=int, default=20, help="Chosen for each text, the end included.")
    options.add_argument("--beams", type=int, default=5)
    options.add_argument("--rounds", type=int, default=3, help="The side with no cache runs once.")
    options.add_argument("--device", default="auto")
    options.add_argument("--json", action="store_true")
    args = options.parse_args()
    settings = Settings(beams=args.beams, max_tokens=args.tokens - 1, device=args.device)
    hardware = choose_hardware(settings)
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, CHIASM_CACHE=cache):
        sides = chiasm_sides(args.photos, settings, hardware) | {
            "git": git_side(args.photos, settings, hardware)
        }
        seconds = dict.fromkeys(sides, np.inf)
        for name in [*["chiasm", "git"] * args.rounds, "uncached"]:
            began = time.perf_counter()
            assert sides[name]() == [args.tokens] * args.photos
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    figures = {"hardware": str(hardware), **{f"seconds_{name}": round(s, 3) for name, s in seconds.items()}}
    figures |= {f"ratio_{name}": round(seconds[name] / seconds["chiasm"], 2) for name in ("uncached", "git")}
    print(json.dumps(figures) if args.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
