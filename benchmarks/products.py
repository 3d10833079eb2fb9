"""The product recipe beside logistic regression on SigLIP 2's image vector and the title's TF-IDF.

    python benchmarks/products.py FASHION_PRODUCTS --out runs/products

The folder holds `styles.csv` and `images/`. Rows with `id % 5 == 0` are the test part. The baseline
trains on all the others, and Chiasm holds a tenth of them out. It needs the `dev` extra.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score

import chiasm

RECIPE = Path(__file__).parents[1] / "recipes/products-chiasm-classify.toml"


def read_products(folder: Path) -> pd.DataFrame:
    table = pd.read_csv(folder / "styles.csv")
    table["image"] = [str(folder / "images" / f"{number}.jpg") for number in table.id]
    table["split"] = np.where(table.id % 5, "train", "test")
    return table


def baselines(table: pd.DataFrame, towers: str) -> dict[str, dict[str, float]]:
    train, labels = (table.split == "train").to_numpy(), table.articleType.to_numpy()
    photos = np.stack([row["vector"] for row in chiasm.embed(towers, table, of="image")])
    titles = TfidfVectorizer().fit(table.productDisplayName[train]).transform(table.productDisplayName)
    features, scores = np.hstack([photos, titles.toarray()]), {}
    for strength in (1, 10, 100):
        fitted = LogisticRegression(C=strength, max_iter=1000).fit(features[train], labels[train])
        guesses = fitted.predict(features[~train])
        scores[f"logistic_c{strength}"] = {
            "accuracy": 100 * accuracy_score(labels[~train], guesses),
            "macro_f1": 100 * f1_score(labels[~train], guesses, average="macro"),
        }
    return scores


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("folder", type=Path)
    options.add_argument("--out", required=True)
    args = options.parse_args()
    table = read_products(args.folder)
    run = chiasm.finetune(table, config=RECIPE, out=args.out, resume=True)
    ours = run.evaluate(table) | {"training_seconds": run.metrics["seconds"]}
    print(json.dumps({"chiasm": ours} | baselines(table, run.config.settings.towers)))


if __name__ == "__main__":
    main()
