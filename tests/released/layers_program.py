"""A program written for the PyTorch layers of 0.1.0. Never change it to suit a later version.

It prints its figures as JSON. layers_figures.json has what it printed under that release.
"""

import io
import json
import tempfile

import numpy as np
import torch

import emberstore as es
import emberstore.nn.torch as enn

IDS = torch.from_numpy(np.random.default_rng(0).integers(0, 60, (8, 2, 6, 3)))


class Model(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        rule = es.optim.Adagrad(0.02, 1e-3)
        items = store.table("items", 4, capacity=9, optimizer=rule, admission=es.admit.MinCount(2))
        users = store.table("users", 4, optimizer=es.optim.SGD(0.05), padding_id=0)
        self.item, self.frozen = enn.Embedding(items), enn.Embedding(users, freeze=True)
        self.seen = enn.EmbeddingBag(items, "sqrtn")
        self.single = enn.EmbeddingCollection({"user": users, "item": items})
        self.lists = enn.EmbeddingBagCollection({"friends": users}, mode="sum")
        self.weights = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.head = torch.nn.Parameter(torch.tensor([1.0, -2.0, 0.5, 3.0]))

    def forward(self, ids):
        flat, weights = ids.flatten(), self.weights.repeat(len(ids))
        lengths = torch.full((len(ids),), 3)
        features = {"user": ids[:, 0], "item": ids[:, 1], "friends": (flat, lengths, weights)}
        vectors = [*self.single(features).values(), *self.lists(features).values()]
        vectors += [self.item(ids[:, 2]), self.frozen(ids[:, 1])]
        vectors.append(self.seen(flat, torch.arange(len(ids)) * 3, weights))
        return (sum(vectors).tanh() @ self.head - 1).square().mean()


def train(folder, stop):
    """Two optimizers under one scaler, with their states in the commit's `extra`."""
    with es.Store(folder) as store:
        model, losses = Model(store), []
        dense, tables = torch.optim.SGD(model.parameters(), 0.01, 0.9), enn.TableOptimizer(model)
        parts = [model, dense, tables, schedule := torch.optim.lr_scheduler.StepLR(tables, 3, 0.5)]
        if store.extra:
            store.rollback()
            for part, state in zip(parts, torch.load(io.BytesIO(store.extra)), strict=True):
                part.load_state_dict(state)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for batches in es.prefetched(IDS[store.step or 0 : stop], lambda ids: (model.item, ids)):
            model.zero_grad()
            for ids in batches:
                scaler.scale(loss := model(ids)).backward()
                losses.append(loss.item())
            scaler.unscale_(dense)
            scaler.unscale_(tables)
            losses.append(tables.clip_grad_norm_(4.0, model.parameters()).item())
            scaler.step(dense)
            scaler.step(tables)
            scaler.update()
            schedule.step()
        torch.save([part.state_dict() for part in parts], file := io.BytesIO())
        store.commit(step=stop, extra=file.getvalue())
        sizes = [len(store["items"]), len(store["users"]), store["items"].optimizer.lr]
        return [*losses, model.eval()(IDS[0, 0] + 30).item(), *sizes], list(model.state_dict())


def main():
    with tempfile.TemporaryDirectory() as folder:
        (first, _), (resumed, keys) = train(folder, 4), train(folder, 8)
    return {"figures": first + resumed, "keys": keys}


if __name__ == "__main__":
    print(json.dumps(main()))
