"""PyTorch's `flex_attention`, compiled, with a block mask that is made beforehand."""

from __future__ import annotations

from collections.abc import Callable

import torch

from tecore.bench.calls import Contender
from tecore.bench.peers import Work
from tecore.bench.peers.tensors import Tensor, tensors, unpaged


def _compiled(
    work: Work, keeps: Callable[..., Tensor], score: Callable[..., Tensor] | None = None
) -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tokens = len(work["query"])
    mask = create_block_mask(keeps, None, None, tokens, tokens, device="cpu")
    attend = torch.compile(flex_attention, dynamic=False)
    return unpaged(work, lambda q, k, v, _: attend(q, k, v, score, mask, enable_gqa=True))


def relative_bias(work: Work) -> Contender:
    (bias,) = tensors(work, "bias")
    return _compiled(work, lambda b, h, q, k: k <= q, lambda z, b, h, q, k: z + bias[h, q - k])


def documents(work: Work) -> Contender:
    (ids,) = tensors(work, "documents")
    return _compiled(work, lambda b, h, q, k: (k <= q) & (ids[q] == ids[k]))
