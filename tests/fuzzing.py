"""Random damage to stored JSON."""

import copy

ODDITIES = [None, True, -1, 0, 1.5, 10**30, 1e999, "", "x", "\ud800", [], [[]], [{}], {}, {"a": []}]


def with_one_oddity(rng, stored):
    """A copy in which one value, at any depth, is replaced or missing."""
    stored = node = copy.deepcopy(stored)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.2:
            break
        node = node[key]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(ODDITIES))
    return stored
