"""SCALE on real products: classification, and clustering after label-free pre-training beside SigLIP 2.

    python benchmarks/scale_products.py FASHION_PRODUCTS --out runs/scale

The folder and the test part are as in products.py. It needs the `dev` extra.
"""

import argparse
import json
from pathlib import Path

from products import read_products

import chiasm

RECIPES = Path(__file__).parents[1] / "recipes"
SIGLIP = "google/siglip2-base-patch16-224"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("folder", type=Path)
    options.add_argument("--out", type=Path, required=True)
    args = options.parse_args()
    table = read_products(args.folder)
    classifier, pretrained = (
        verb(table, config=RECIPES / f"products-scale-{name}.toml", out=args.out / name, resume=True)
        for verb, name in ((chiasm.finetune, "classify"), (chiasm.pretrain, "pretrain"))
    )
    results = {"classify": classifier.evaluate(table) | {"seconds": classifier.metrics["seconds"]}}
    results["pretrain"] = {
        name: pretrained.metrics[name] for name in ("steps", "seconds", "modality_weights")
    }
    columns = {"text": "productDisplayName", "label": "articleType"}
    for name, run, subsets in (
        ("scale", pretrained, ["text,table,image", "text,image", "image"]),
        ("siglip", chiasm.load(SIGLIP), ["text,image", "image"]),
    ):
        for subset in subsets:
            clusters, retrieval = (
                run.evaluate(table, task=task, query=subset, column=columns)
                for task in ("cluster", "retrieval")
            )
            results[f"{name} {subset}"] = clusters | retrieval
    print(json.dumps(results))


if __name__ == "__main__":
    main()
