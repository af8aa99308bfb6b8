"""A table as plain dicts, one id at a time, with no tiers. It shares no code with the library."""

import hashlib
import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np

import emberstore as es

MASK = 2**64 - 1
NARROW = {"float16": (10, -14), "bfloat16": (7, -126)}  # bits of fraction, and least exponent


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def key_of(kind, seed, name):
    return int.from_bytes(hashlib.sha256(f"{kind}/{seed}/{name}".encode()).digest()[:8], "little")


def bits(key, position):
    return mix(key + (position + 1) * 0x9E3779B97F4A7C15)


def uniform(kind, seed, name, row_id, position):
    return (bits(mix(mix(row_id) ^ key_of(kind, seed, name)), position) >> 11) / 2**53


def rounded(value, precision, draw=None):
    """A float32 in a 16-bit type: the nearest value, or a neighbour by a draw of 32 bits."""
    if precision not in NARROW:
        return value
    fraction_bits, least_exponent = NARROW[precision]
    gap = Fraction(2) ** (max(math.frexp(value)[1] - 1, least_exponent) - fraction_bits)
    gaps, parts = Fraction(abs(float(value))) / gap, 2 ** (23 - fraction_bits)
    whole = round(gaps) if draw is None else (round(gaps * parts) + draw * parts // 2**32) // parts
    return math.copysign(whole * gap, value)


class ModelTable:
    """Rows start as Uniform(-1, 1). The optimizer is SGD, Adagrad or Adam."""

    def __init__(self, name, dim, dtype, state_dtype=None, **settings):
        self.name, self.dim, self.precision, self.state_precision = name, dim, dtype, state_dtype
        self.dtype = np.dtype("float32" if dtype in NARROW else dtype)
        self.settings = settings
        self.records = {}  # a counter is a record without "vector"
        self.words = {}  # each id's word, and when it was last given while it had no record
        self.updates = 0
        self.snapshot = None  # the last one written or restored
        self.slim_snapshot = None  # the folder of the last one without state

    @property
    def rows(self):
        return {i: record for i, record in self.records.items() if "vector" in record}

    def contents(self):
        return {
            i: {name: np.asarray(value).tolist() for name, value in row.items()}
            for i, row in self.rows.items()
        }

    def lookup(self, ids, now=None):
        for i, sightings in Counter(ids if now is not None else []).items():
            if i == self.settings["padding_id"]:
                continue
            record = self._use(i, now)
            record["count"] += sightings
            if "vector" not in record and self._admits(i, record["count"], sightings):
                self._start(i)
        zeros, rows = np.zeros(self.dim), self.rows
        vectors = [rows[i]["vector"] if i in rows else zeros for i in map(self._source, ids)]
        return np.array(vectors, self.dtype).reshape(len(ids), self.dim)

    def update(self, ids, grads, now, observe=True):
        self.updates += 1
        sums = {}
        for i, grad in zip(map(self._source, ids), grads.astype(self.dtype), strict=True):
            sums[i] = sums[i] + grad if i in sums else grad
        for i in sums.keys() & self.rows.keys():
            self._step(self._use(i, now) if observe else self.records[i], sums[i])
            self._round(i)

    def set_fallback(self, i, now):
        self.settings["fallback_id"] = i
        if i is not None and i not in self.rows:
            count = self.records.get(i, {"count": 0})["count"]
            self.records[i] = {"count": count, "last_seen": math.floor(now)}
            self._start(i)

    def divisor(self, bag, weights, mode):
        weights = [
            float(w) for i, w in zip(bag, weights, strict=True) if i != self.settings["padding_id"]
        ]
        sizes = {"sum": 1, "mean": sum(weights), "sqrtn": math.sqrt(sum(w * w for w in weights))}
        return self.dtype.type(sizes[mode])

    def pool(self, bags, weights, mode, now=None):
        vectors = iter(self.lookup([i for bag in bags for i in bag], now))
        pooled = np.zeros((len(bags), self.dim), self.dtype)
        for row, bag, bag_weights in zip(pooled, bags, weights, strict=True):
            for weight in bag_weights:
                row += self.dtype.type(weight) * next(vectors)
            divisor = self.divisor(bag, bag_weights, mode)
            row[:] = row / divisor if divisor else 0
        return pooled

    def update_pooled(self, bags, weights, mode, grads, now):
        spread = [
            (self.dtype.type(weight) / divisor if divisor else 0) * grad
            for bag, bag_weights, grad in zip(bags, weights, grads.astype(self.dtype), strict=True)
            for divisor in [self.divisor(bag, bag_weights, mode)]
            for weight in bag_weights
        ]
        self.update([i for bag in bags for i in bag], np.array(spread), now)

    def assign(self, ids, vectors, now):
        for i, vector in zip(ids, vectors, strict=True):
            if i != self.settings["padding_id"]:
                self._set(self._use(i, now), vector)

    def learn(self, i, word, now):
        seen = self.words.setdefault(i, (word, math.floor(now)))[1]
        if i not in self.records and self.settings["max_cold_secs"] is not None:
            self.words[i] = word, max(seen, math.floor(now))

    def words_of(self, ids):
        return [self.words.get(i, [None])[0] for i in ids]

    def delete(self, ids):
        doomed = {*ids} & self.records.keys() - {self.settings.get("fallback_id")}
        self.words = {i: word for i, word in self.words.items() if i not in doomed}
        return sum("vector" in self.records.pop(i) for i in doomed)

    def evict(self, now):
        limit = self.settings["max_cold_secs"]
        for i, (_, seen) in [*self.words.items()]:
            if limit is not None and i not in self.records and math.floor(now) - seen > limit:
                del self.words[i]
        idle = {i: math.floor(now) - record["last_seen"] for i, record in self.records.items()}
        return self.delete([i for i in idle if limit is not None and idle[i] > limit])

    def reset_optimizer(self, optimizer):
        self.settings["optimizer"] = optimizer
        for i, row in self.rows.items():
            self.records[i] = {"count": row["count"], "last_seen": row["last_seen"]}
            self._set(self.records[i], row["vector"])

    def _start(self, i):
        draws = [uniform("init", 0, self.name, i, j) for j in range(self.dim)]
        self._set(self.records[i], [-1 + 2 * draw for draw in draws])

    def _source(self, i):
        """The id whose row this one reads and trains."""
        own = "vector" in self.records.get(i, {}) or i == self.settings["padding_id"]
        return i if own else self.settings.get("fallback_id")

    def _use(self, i, now):
        record = self.records.setdefault(i, {"count": 0, "last_seen": math.floor(now)})
        record["last_seen"] = max(record["last_seen"], math.floor(now))
        return record

    def _admits(self, i, count, sightings):
        match self.settings["admission"]:
            case None:
                return True
            case es.admit.MinCount(n=n):
                return count >= n
            case es.admit.Probability(p=p):
                numbers = range(count - sightings, count)
                return any(uniform("admit", 0, self.name, i, n) < p for n in numbers)
        return False

    def _set(self, record, vector):
        nearest = [rounded(value, self.precision) for value in np.array(vector, self.dtype)]
        record["vector"] = np.array(nearest, self.dtype)
        names = {"SGD": [], "Adagrad": ["sum"], "Adam": ["exp_avg", "exp_avg_sq"]}
        for name in names[type(self.settings["optimizer"]).__name__]:
            record[name] = np.zeros(self.dim, self.dtype)

    def _round(self, i):
        row, key = self.records[i], bits(mix(i), key_of("round", 0, self.name) ^ self.updates)
        draws = ((key + column * (key >> 32)) % 2**32 for column in itertools.count())
        for name in (name for name in row if name not in ("count", "last_seen")):
            precision = self.precision if name == "vector" else self.state_precision
            row[name] = np.array(
                [rounded(x, precision, next(draws)) for x in row[name]], self.dtype
            )

    def _step(self, row, g):
        optimizer, real = self.settings["optimizer"], self.dtype.type
        match optimizer:
            case es.optim.SGD(lr=lr):
                move = real(lr) * g
            case es.optim.Adagrad(lr=lr, eps=eps):
                row["sum"] = row["sum"] + g * g
                move = real(lr) * g / (np.sqrt(row["sum"]) + real(eps))
            case es.optim.Adam(lr=lr, betas=(b1, b2), eps=eps):
                row["exp_avg"] = row["exp_avg"] + real(1 - b1) * (g - row["exp_avg"])
                row["exp_avg_sq"] = real(b2) * row["exp_avg_sq"] + real(1 - b2) * g * g
                scale = np.sqrt(row["exp_avg_sq"]) * real(1 / math.sqrt(1 - b2**self.updates))
                move = real(lr / (1 - b1**self.updates)) * row["exp_avg"] / (scale + real(eps))
        row["vector"] = row["vector"] - move
