"""The two-tower example's recall, beside the same model on `nn.Embedding` and beside popularity."""

import argparse
import contextlib
import io
import statistics
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import rating_log
import torch_two_tower as example


def on_nn_embedding(
    training: rating_log.Ratings, users: np.ndarray, seen: list[list[int]], seed: int
) -> np.ndarray:
    """Every id has a row from the start. Negatives are drawn by the counts so far, as there."""
    torch.manual_seed(seed)
    rng, names = (
        np.random.default_rng(seed),
        [np.union1d(training.users, users), np.unique(training.items)],
    )
    towers = torch.nn.ModuleList(torch.nn.Embedding(len(ids), example.DIM) for ids in names)
    for tower in towers:
        torch.nn.init.normal_(tower.weight, std=example.START_STD)
    optimizer, counts = torch.optim.Adagrad(towers.parameters(), example.LEARNING_RATE), 0
    for step, batch in enumerate(training.batches(example.BATCH_SIZE)):
        user_at, item_at = names[0].searchsorted(batch.users), names[1].searchsorted(batch.items)
        counts += np.bincount(item_at, minlength=len(names[1]))
        if step % example.REFRESH_EVERY == 0:
            chances = counts**0.75 / (counts**0.75).sum()
        drawn = rng.choice(len(chances), example.NEGATIVES, p=chances)
        rows = (
            towers[n](torch.from_numpy(at)) for n, at in ((0, user_at), (1, item_at), (1, drawn))
        )
        optimizer.zero_grad()
        example.sampled_softmax(*rows, chances[drawn], item_at[:, None] == drawn).backward()
        optimizer.step()
    with torch.no_grad():
        scores = towers[0].weight[names[0].searchsorted(users)] @ towers[1].weight.T
    for line, own in zip(scores, seen, strict=True):
        line[names[1].searchsorted(own)] = -torch.inf
    return names[1][scores.topk(example.K).indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a ratings log; by default a generated one")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    log = rating_log.read(args.ratings) if args.ratings else rating_log.generate(100_000)
    training, held_out = log.split_by_time()
    users = np.unique(held_out.users)
    seen = example.seen_by(training, users)

    def on_emberstore(seed: int) -> np.ndarray:
        with contextlib.redirect_stdout(io.StringIO()):
            return example.recommend(
                training, users, seen, example.parse_options([f"--seed={seed}"])
            )

    contenders = {
        "emberstore": on_emberstore,
        "nn.Embedding": lambda seed: on_nn_embedding(training, users, seen, seed),
        "popularity": lambda _: example.most_popular(training, seen),
    }
    print(f"Recall@{example.K}, over {args.seeds} seeds")
    for name, best in contenders.items():
        found = [example.recall(held_out, users, best(seed)) for seed in range(args.seeds)]
        print(f"  {name:<14}{statistics.mean(found):.4f} ({min(found):.4f} to {max(found):.4f})")


if __name__ == "__main__":
    main()
