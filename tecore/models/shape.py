"""A model's sizes, read off its trace, for those who call single ops."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tecore.catalog.experts import GATES
from tecore.models.checkpoints.base import Checkpoint
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.config import has_own_family, language_model, quantization_config
from tecore.models.mixture import Mixture
from tecore.models.network import Network
from tecore.models.nodes.attention import Attention
from tecore.models.nodes.products import Product
from tecore.models.nodes.recurrent import Stateful
from tecore.models.nodes.rows import Rowwise
from tecore.models.outline import left_out, outline_family
from tecore.models.quantization import Activations, read_quantization
from tecore.models.scope import Scope
from tecore.models.scope.base import ACTIVATIONS
from tecore.models.trace import Trace
from tecore.models.tracer import trace_model

_GATED = {op: name for name, op in GATES.items()}
_UNGATED = set(ACTIVATIONS.values()) - {"sigmoid"}


@dataclass(frozen=True)
class ModelShape:
    name: str
    dtype: str  # "bfloat16", "float16" or "float32"
    hidden_size: int
    intermediate_size: int  # of the commonest MLP, or of one expert
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    #: Each product's (N, K), as the fuser joins them, and how many times a token meets it.
    linears: dict[str, tuple[int, int]]
    calls: dict[str, int]
    weights: int  # in all, a tied embedding counted once
    attentions: list[tuple[int, int, int]]  # (heads, KV heads, head size) of each kind of layer
    stateful: list[tuple[str, dict[str, Any]]]  # each kind that keeps a state: its op and sizes
    activation: str
    gated_mlp: bool
    norm: str  # "rms"; "rms+1", which scales by 1 + weight; or "layer"
    int8: bool  # a W8A8 checkpoint; the next two describe its activations
    int8_dynamic: bool
    int8_symmetric: bool
    uncovered: tuple[str, ...]  # a sentence for each part that tecore has no kernel for


def shape_from_config(name: str, config: Mapping[str, Any]) -> ModelShape:
    """Raises ValueError, naming the field, for a config that describes no model."""
    missing: list[str] = []
    try:
        trace = trace_model(DeclaredCheckpoint(config, sizes_only=True))
    except ValueError:
        if has_own_family(config):
            raise
        checkpoint = DeclaredCheckpoint(config, outline_family(config), sizes_only=True)
        trace = Trace(checkpoint, checkpoint.config, None)
        trace.result = checkpoint.family.function(Scope(trace)).value
        missing += left_out(checkpoint.config, checkpoint.family.model_type)
    return _shape(name, trace, config, missing)


def shape_from_checkpoint(name: str, checkpoint: Checkpoint) -> ModelShape:
    return _shape(name, trace_model(checkpoint), {}, [])


def _shape(name: str, trace: Trace, written: Mapping[str, Any], missing: list[str]) -> ModelShape:
    config, network = trace.config, Network(trace)
    products = collections.Counter(_products(network))
    linears, calls = dict[str, tuple[int, int]](), dict[str, int]()
    for (label, shape), count in products.most_common():
        unique = f"{label}_{shape[0]}x{shape[1]}" if label in linears else label
        linears[unique], calls[unique] = shape, count
    order = dict.fromkeys(x for label, _ in products for x in linears if x.startswith(label))
    activation, is_gated = next(_activations(network), ("silu", True))
    attentions = (each for each in network.nodes if isinstance(each, Attention))
    kinds = list(dict.fromkeys((x.heads, x.kv_heads, x.head_dim) for x in attentions))
    heads = kinds or [(config.num_attention_heads, config.num_key_value_heads, config.head_dim)]
    stateful = [each.use for each in network.nodes if isinstance(each, Stateful)]
    int8, other_schemes = read_quantization(quantization_config(written))
    return ModelShape(
        name=name,
        dtype=config.dtype,
        hidden_size=config.hidden_size,
        intermediate_size=linears.get("down", (0, config.hidden_size))[1],
        num_layers=config.num_hidden_layers,
        num_heads=heads[0][0],
        num_kv_heads=heads[0][1],
        head_dim=heads[0][2],
        vocab_size=config.vocab_size,
        linears={label: linears[label] for label in order},
        calls=calls,
        weights=sum(each.size for each in network.weights),
        attentions=kinds,
        stateful=[each for nth, each in enumerate(stateful) if each not in stateful[:nth]],
        activation=activation,
        gated_mlp=is_gated,
        norm=trace.memo.get("norm", "rms"),
        int8=int8 is not None,
        int8_dynamic=(int8 or Activations()).dynamic,
        int8_symmetric=(int8 or Activations()).symmetric,
        uncovered=(*missing, *_other_parts(written), *other_schemes),
    )


def labelled(weights: Any) -> list[tuple[str, tuple[int, int]]]:
    """A `Projection`'s or one expert's matrices, as ("qkv", (N, K)) and the like."""
    if isinstance(weights, Mixture):
        return list(zip(("gate_up", "down"), weights.shapes, strict=True))
    names = [each.rpartition(".")[2].removesuffix("_proj") for each in weights.names]
    return [(("" if max(map(len, names)) == 1 else "_").join(names), weights.shape)]


def _products(network: Network) -> Iterator[tuple[str, tuple[int, int]]]:
    for weights in network.multiplied():
        yield from labelled(weights) * getattr(weights, "chosen", 1)


def _activations(network: Network) -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it is gated."""
    for node in network.nodes:
        for op in node.fused.values() if isinstance(node, Product) else [node]:
            if isinstance(op, Rowwise) and op.built_in in (*_GATED, *_UNGATED):
                yield _GATED.get(op.built_in, op.built_in), op.built_in in _GATED
        for mixture in (each for each in node.weights if isinstance(each, Mixture)):
            yield mixture.activation, mixture.activation != "relu2"


def _other_parts(written: Mapping[str, Any]) -> Iterator[str]:
    if language_model(written)[0].flag("is_encoder_decoder"):
        yield "The encoder is not covered."
    for tower in "vision", "audio":
        if written.get(f"{tower}_config") is not None:
            yield f"The {tower} tower is not covered; only the language model is."
