"""Truncation rules. Each takes logits and returns the positions of those to keep, never none.

They may be handed a whole vocabulary, so they find a cut-off value and compare with it instead of ranking tokens.
Those that run by default call ufuncs and methods directly: a step evicts NumPy's wrappers from the caches.
"""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Positions = NDArray[np.intp]

# As a cut-off, this drops only the banned tokens.
LOWEST = float(np.finfo(np.float32).min)
# How many running maxima `top_k` keeps.
LANES = 1024
# The histogram of `typical`.
BINS_PER_NAT = 32
MOST_NATS = 32


def largest(logits: Logits) -> np.float32:
    """On the few logits that a cut leaves, this is several times quicker than `max`."""
    found: np.float32 = logits[logits.argmax()]
    return found


def running_sum(weights: Logits) -> NDArray[np.float64]:
    return np.add.accumulate(weights.astype(np.float64))


def at_least(logits: Logits, cutoff: float) -> Positions:
    return (logits >= max(cutoff, LOWEST)).nonzero()[0]


def top_k(logits: Logits, k: int) -> Positions:
    """The k largest, largest first; of equals, the earliest."""
    cutoff = LOWEST
    if k < len(logits):
        # The k-th largest of any subset is a lower bound, and among the maxima of many lanes it is a close one.
        if 2 * k <= LANES <= len(logits):
            subset = np.maximum.reduce(logits[: len(logits) // LANES * LANES].reshape(-1, LANES))
        else:
            subset = logits.copy()
        subset.partition(-k)
        cutoff = subset.item(-k)
    kept = at_least(logits, cutoff)
    return kept[(-logits[kept]).argsort(kind="stable")[:k]]


def min_p(logits: Logits, p: float) -> Positions:
    """Those at least p times as likely as the likeliest."""
    return at_least(logits, float(largest(logits)) + math.log(p))


def top_n_sigma(logits: Logits, n: float) -> Positions:
    """Those within n standard deviations of the largest."""
    allowed = logits if logits.min() > -np.inf else logits[logits > -np.inf]
    with np.errstate(over="ignore"):
        return at_least(logits, float(allowed.max()) - n * float(allowed.std()))


def top_p(logits: Logits, p: float) -> Positions:
    """The likeliest, until their probabilities add up to p."""
    weights = np.exp(logits - largest(logits))
    total = float(np.add.reduce(weights))
    # All the weights under this bound cannot add up to the share that is dropped, so they need no sorting.
    bound = min((1 - p) * total / len(weights), 1.0)
    ranked = weights[weights >= bound]
    ranked.sort()
    last = int(running_sum(ranked[::-1]).searchsorted(p * total))
    return at_least(weights, ranked.item(max(len(ranked) - 1 - last, 0)))


def typical(logits: Logits, p: float) -> Positions:
    """Those whose surprise is nearest the entropy, until their probabilities add up to p."""
    surprise = np.minimum(log_total(logits) - logits, -LOWEST)
    probabilities = np.exp(-surprise)
    distance = np.abs(surprise - (probabilities * surprise).sum())
    # A histogram of the distances leaves only the bin that holds the cut-off to be sorted.
    bins = (np.minimum(distance, MOST_NATS) * BINS_PER_NAT).astype(np.intp)
    mass = np.bincount(bins, probabilities).cumsum()
    edge = int(mass.searchsorted(p, side="right"))
    border = (bins == edge).nonzero()[0]
    border = border[distance[border].argsort(kind="stable")]
    last = running_sum(probabilities[border]).searchsorted(p - (mass[edge - 1] if edge else 0), "right")
    return np.concatenate([(bins < edge).nonzero()[0], border[: last + 1]])


def xtc(logits: Logits, threshold: float) -> Positions:
    """Of the tokens whose probability reaches the threshold, only the least likely stays."""
    likely = logits[at_least(logits, log_total(logits) + math.log(threshold) if threshold else LOWEST)]
    return np.flatnonzero(logits <= likely.min(initial=np.inf))


def surprise_at_most(logits: Logits, bits: float) -> Positions:
    """Those whose probability is at least 2 ** -bits, or else the likeliest."""
    return at_least(logits, min(log_total(logits) - bits * math.log(2), float(largest(logits))))


def log_total(logits: Logits) -> float:
    """What to take from a logit to get its log-probability."""
    peak = float(largest(logits))
    return peak + math.log(np.exp(logits - peak).sum())
