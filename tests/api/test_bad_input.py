"""One argument at a time is made wrong: the error names it, and nothing is written."""

import re

import numpy as np
import pytest
from support import BF16, F16, F32, int8s, normal, rope_table

import tecore
from tecore import bfmmla, ops, reference

I8, I32, I64 = np.int8, np.int32, np.int64


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


def sevens(*shape, dtype=BF16):
    """For outputs: no op here computes a seven, so a write shows."""
    return np.full(shape, 7, dtype)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def not_arrays(good):
    """What no array argument accepts: other objects, and dtypes that no kernel has."""
    wrong_kind = np.float64 if good.dtype.kind == "i" else np.int16
    swapped = good.astype(F32 if good.dtype.kind != "i" else I32)
    swapped = swapped.astype(swapped.dtype.newbyteorder())
    return ["text", object(), good.astype(wrong_kind), good.astype(np.complex64), swapped]


def snapshot(arguments):
    return [value.tobytes() for value in arguments if isinstance(value, np.ndarray)]


def fault(function, arguments, *names, watched=()):
    """What is amiss with the way a wrong call is refused, or None."""
    values = [*arguments.values(), *watched]
    before = snapshot(values)
    try:
        function(**arguments)
    except (TypeError, ValueError) as error:
        if snapshot(values) != before:
            return "wrote before raising"
        if not any(re.search(rf"\b{name}\b", str(error)) for name in names):
            return f"not named in: {error}"
        return None
    except Exception as error:
        return f"raised {error!r}"
    return "accepted"


def refuses(function, good, written="", *, watched=(), **wrong):
    """Try each of `wrong`'s values in turn, after those that are wrong for any array.

    `good` must then still work, which shows that the one change was the cause.
    """
    faults = []
    for name in {**good, **wrong}:
        values = list(wrong.get(name, []))
        if isinstance(good.get(name), np.ndarray):
            values += not_arrays(good[name])
        if name in written.split():
            values.append(read_only(good[name]))
        for value in values:
            if problem := fault(function, {**good, name: value}, name, watched=watched):
                shown = f"{value.dtype}{value.shape}" if hasattr(value, "shape") else repr(value)
                faults.append(f"{name} = {shown}: {problem}")
    assert not faults, "\n".join(faults)
    return function(**good)


def unlike(array):
    """Arrays that differ from `array` in one length, in rank, or in being another float type."""
    wrong = [np.concatenate([array, array], axis) for axis in range(array.ndim)]
    wrong += [array[..., :-1].copy(), np.stack([array, array])]
    return wrong + ([array.astype(F16)] if array.dtype == BF16 else [])


X, WEIGHT, SCALAR = ones(3, 16), ones(16), ones()
EPSILONS = ["small", None]


def test_norms():
    common = {"weight": unlike(WEIGHT), "epsilon": EPSILONS}
    good = {"out": sevens(3, 16), "input": X, "weight": WEIGHT, "epsilon": 1e-6}
    refuses(ops.rms_norm, good, "out", out=[*unlike(X), None], input=[SCALAR, None], **common)
    good = {"input": sevens(3, 16), "residual": sevens(3, 16), "weight": WEIGHT, "epsilon": 1e-6}
    refuses(ops.fused_add_rms_norm, good, "input residual", residual=[*unlike(X), None], **common)


def test_top_level_norms():
    common = {"x": [SCALAR, None], "weight": unlike(WEIGHT), "eps": EPSILONS}
    good = {"x": X, "weight": WEIGHT, "out": sevens(3, 16)}
    refuses(tecore.rms_norm, good, "out", out=unlike(X), **common)
    good = {"x": sevens(3, 16), "residual": sevens(3, 16), "weight": WEIGHT, "inplace": True}
    refuses(tecore.fused_add_rms_norm, good, "x residual", residual=unlike(X), **common)
    refuses(tecore.fused_add_rms_norm_quant, good, "residual", residual=unlike(X), **common)

    q = tecore.Quantized(sevens(3, 16, dtype=I8), sevens(3, 1, dtype=F32), None, "bfloat16")
    outs = [
        q.values,
        q._replace(values=q.values[:2]),
        q._replace(values=read_only(q.values)),
        q._replace(scale=q.scale[:2]),
        q._replace(scale=q.scale.astype(F16)),
    ]
    good = {"x": X, "weight": WEIGHT, "out": q}
    refuses(tecore.rms_norm_quant, good, out=outs, watched=q, **common)
    assert fault(tecore.rms_norm_quant, {**good, "symmetric": False}, "out", "azp") is None


def test_quantisation():
    out = sevens(3, 16, dtype=I8)
    outs = [*unlike(out), out.astype(np.uint8), X]
    good = {"out": out, "input": X, "scale": np.float32([0.5]), "azp": I32([1])}
    scales, azps = [ones(2, dtype=F32), ones(0, dtype=F32), None], [I32([1, 2]), np.float32([1])]
    refuses(ops.static_scaled_int8_quant, good, "out", out=outs, scale=scales, azp=azps)

    good = {"x": X, "scale": 0.5, "azp": 1}
    refuses(tecore.static_scaled_int8_quant, good, scale=[*scales, "half"], azp=[*azps, 2**40, 0.5])
    refuses(tecore.dynamic_scaled_int8_quant, {"x": X}, x=[SCALAR, None])

    scale, azp = sevens(3, 1, dtype=F32), sevens(3, 1, dtype=I32)
    good = {"out": sevens(3, 16, dtype=I8), "input": X, "scale": scale, "azp": azp}
    wrong = {"out": outs, "scale": [*unlike(scale), None], "azp": [*unlike(azp), azp.astype(I64)]}
    refuses(ops.dynamic_scaled_int8_quant, good, "out scale azp", **wrong)


def test_silu_and_mul():
    outs, odd = unlike(ones(3, 8)), [ones(3, 17), SCALAR]
    refuses(ops.silu_and_mul, {"out": sevens(3, 8), "input": X}, "out", out=outs, input=odd)
    refuses(tecore.silu_and_mul, {"x": X, "out": sevens(3, 8)}, "out", out=outs, x=odd)


@pytest.mark.parametrize("top_level", [False, True])
def test_rotary_embedding(top_level):
    good = {
        "positions": I64([1, 2, 9]),
        "query": sevens(3, 32),
        "key": sevens(3, 16),
        "head_size": 16,
        "cos_sin_cache": rope_table(10, 16, BF16),
        "is_neox": True,
    }
    refuses(
        tecore.rotary_embedding if top_level else ops.rotary_embedding,
        {**good, "inplace": True} if top_level else good,
        "query key",
        # The wrong position comes last, so a kernel that checks as it goes has written by then.
        positions=[I64([1, 2, 10]), I64([1, 2, -1]), I64([1, 2, 2**32 + 1]), I64([1, 2])],
        query=[sevens(3, 33), None],
        key=[sevens(2, 16), sevens(3, 17), sevens(3, 2, 8), sevens(3, 16, dtype=F16)],
        head_size=[0, -16, 24, 8, 16.5, 10**400, None],
        cos_sin_cache=[ones(10, 18), ones(10, 15), ones(160), ones(10, 16, dtype=F16)],
    )


def test_linear():
    weight, bias = ones(5, 16), ones(5)
    good = {"weight": weight, "bias": bias, "backend": "te"}
    wrong = {"weight": [WEIGHT, ones(2, 5, 16), None], "bias": [ones(4), ones(2, 5)]}
    layer = refuses(tecore.Linear, good, backend=["blas", 1], **wrong)
    call = {"x": [ones(3, 15), ones(3, 17), SCALAR, None], "out": unlike(ones(3, 5))}
    refuses(layer, {"x": X, "out": sevens(3, 5)}, "out", **call)
    assert fault(layer, {"x": X.astype(F16)}, "x") is None

    good = {**good, "weight": weight.astype(I8), "weight_scale": ones(5, dtype=F32)}
    wrong["weight"] = [WEIGHT.astype(I8), ones(2, 5, 16, dtype=I8), None]
    wrong["weight_scale"] = [ones(4, dtype=F32), ones(5, 16, dtype=F32), None]
    wrong["input_scale"] = ["half", ones(2, dtype=F32)]
    wrong["input_azp"] = [3]  # without an input_scale
    layer = refuses(tecore.QuantLinear, good, backend=["blas"], **wrong)
    q = tecore.dynamic_scaled_int8_quant(X)
    call["x"] += [
        q.values,
        q._replace(values=q.values[:, :15]),
        q._replace(values=X),
        q._replace(scale=q.scale[:2]),
        q._replace(azp=ones(2, 1, dtype=I32)),
        q._replace(dtype="float64"),
    ]
    refuses(layer, {"x": X, "out": sevens(3, 5)}, "out", **call)


def wrong_handlers(*others):
    stale = ops.create_onednn_mm_handler(ones(16, 5), 1)
    ops.release_dnnl_matmul_handler(stale)
    return [stale, I64([stale]), 0, -1, 0xDEADBEEF, 2**70, 1.5, None, I64([1, 1]), *others]


def test_handlers():
    sizes = [-1, "many"]
    good = {"b": ones(16, 5), "primitive_cache_size": 4}
    wrong = {"b": [WEIGHT, ones(2, 16, 5), ones(16, 5, dtype=I8)], "primitive_cache_size": sizes}
    plain = refuses(ops.create_onednn_mm_handler, good, **wrong)

    good = {
        "b": ones(16, 5, dtype=I8),
        "b_scales": ones(5, dtype=F32),
        "output_type": "bfloat16",
        "dynamic_act_quant": True,
        "use_azp": True,
        "primitive_cache_size": 4,
    }
    dynamic = refuses(
        ops.create_onednn_scaled_mm_handler,
        good,
        b=[ones(16, 5), ones(16, dtype=I8), ones(16, 5, dtype=np.uint8)],
        b_scales=[ones(4, dtype=F32), ones(0, dtype=F32), None],
        output_type=["int8", "bfloat", np.float64, 3],
        primitive_cache_size=sizes,
    )
    static = ops.create_onednn_scaled_mm_handler(**{**good, "dynamic_act_quant": False})

    common = {"c": unlike(ones(3, 5)), "bias": unlike(ones(5))}
    good = {"c": sevens(3, 5), "a": X, "bias": ones(5), "handler": plain}
    a = [ones(3, 15), ones(3, 17), X.astype(F16)]
    refuses(ops.onednn_mm, good, "c", a=a, handler=wrong_handlers(dynamic), **common)

    common["a"] = [X, ones(3, 15, dtype=I8), ones(3, 16, dtype=np.uint8)]
    common["a_scales"] = [ones(2, 1, dtype=F32), None]
    good = {
        "c": sevens(3, 5),
        "a": X.astype(I8),
        "a_scales": ones(3, 1, dtype=F32),
        "azp": ones(3, 1, dtype=I32),
        "azp_adj": ones(5, dtype=F32),
        "bias": ones(5),
        "handler": dynamic,
    }
    wrong = {"azp": [ones(2, 1, dtype=I32)], "azp_adj": [ones(4, dtype=F32), None]}
    refuses(ops.onednn_scaled_mm, good, "c", handler=wrong_handlers(plain), **wrong, **common)
    good |= {"a_scales": np.float32([1]), "azp": I32([1]), "azp_adj": None, "handler": static}
    refuses(ops.onednn_scaled_mm, good, "c", azp=[I32([1, 1]), None], **common)

    refuses(ops.handler_info, {"handler": plain}, handler=wrong_handlers())
    for handler in plain, dynamic, static:
        refuses(ops.release_dnnl_matmul_handler, {"handler": handler}, handler=wrong_handlers())
        assert fault(ops.release_dnnl_matmul_handler, {"handler": handler}, "handler") is None


# Two requests, of 2 and 1 queries, over 4 blocks of 16 with 2 KV heads of 64.
KEY, QUERY = ones(3, 2, 64), ones(3, 4, 64)
STARTS, LENGTHS, TABLE = I32([0, 2, 3]), I32([20, 5]), I32([[0, 1], [2, -1]])
WRONG_SLOTS = [I64([0, 1, 64]), I64([0, 1, 2**32]), I64([0, 1]), I64([0, 1, 2, 3])]
WRONG_STARTS = [I32([0, 3, 2]), I32([-1, 2, 3]), I32([0, 2]), I32([])]
WRONG_LENGTHS = [I32([1, 5]), I32([20, -5]), I32([20, 5, 5])]
WRONG_TABLES = [I32([[0, 1], [-1, 0]]), TABLE[:1], TABLE[:, :1], TABLE.ravel()]
BEYOND_THE_CACHE = [I32([[0, 4], [2, 0]]), I32([[0, 1], [2**31 - 1, 0]])]
WRONG_PER_HEAD = [ones(3, dtype=F32), ones(8, dtype=F32), ones(2, 4, dtype=F32)]


def test_cache_write():
    good = {
        "key": KEY,
        "value": KEY,
        "key_cache": sevens(4, 2, 16, 64),
        "value_cache": sevens(4, 2, 16, 64),
        "slot_mapping": I64([0, 1, 63]),
        "isa": "auto",
    }
    refuses(
        ops.cpu_attn_reshape_and_cache,
        good,
        "key_cache value_cache",
        key=[ones(3, 128), None],
        value=unlike(KEY),
        key_cache=[sevens(4, 2, 8, 64), sevens(4, 2, 1024)],
        value_cache=unlike(good["value_cache"]),
        slot_mapping=WRONG_SLOTS,
        isa=["quantum", 3],
        kv_cache_dtype=["fp4", "int8"],
    )


def test_attention_ops():
    shape = {
        "num_req": 2,
        "num_heads_q": 4,
        "num_heads_kv": 2,
        "head_dim": 64,
        "seq_lens": LENGTHS,
        "dtype": BF16,
        "query_start_loc": STARTS,
        "causal": True,
        "window_size": -1,
        "isa_hint": "auto",
        "enable_kv_split": True,
        "dynamic_causal": None,
    }
    plan = refuses(
        ops.get_scheduler_metadata,
        shape,
        num_req=[3, -1, "two"],
        num_heads_q=[3, 0, -4],
        num_heads_kv=[3, 0],
        head_dim=[0, 60, 1032],
        seq_lens=WRONG_LENGTHS,
        dtype=[I8, "float64"],
        query_start_loc=WRONG_STARTS,
        window_size=[0, -2, 1.5],
        dynamic_causal=[I32([1])],
        kv_cache_dtype=["fp4"],
    )
    for_other_batches = [
        ops.get_scheduler_metadata(**{**shape, **change})
        for change in (
            {"seq_lens": I32([900, 700])},
            {"query_start_loc": I32([0, 20, 25])},
            {"num_heads_q": 16, "num_heads_kv": 8},
            {"num_req": 3, "seq_lens": I32([20, 5, 5]), "query_start_loc": I32([0, 2, 3, 4])},
        )
    ]
    good = {
        "query": QUERY,
        "key_cache": ones(4, 2, 16, 64),
        "value_cache": ones(4, 2, 16, 64),
        "output": sevens(3, 4, 64),
        "query_start_loc": STARTS,
        "seq_lens": LENGTHS,
        "scale": 0.125,
        "causal": True,
        "alibi_slopes": ones(4, dtype=F32),
        "sliding_window_size": -1,
        "block_table": TABLE,
        "softcap": 0.0,
        "plan": plan,
        "s_aux": ones(4, dtype=F32),
        "dynamic_causal": None,
    }
    refuses(
        ops.cpu_attention_with_kv_cache,
        good,
        "output",
        query=[ones(3, 256), None],
        key_cache=[ones(4, 2, 8, 64), ones(4, 2, 1024)],
        value_cache=unlike(good["value_cache"]),
        output=unlike(QUERY),
        query_start_loc=[*WRONG_STARTS, I32([0, 2, 4])],
        seq_lens=[*WRONG_LENGTHS, I32([33, 5])],
        scale=["one"],
        alibi_slopes=WRONG_PER_HEAD,
        sliding_window_size=[0, -2],
        block_table=WRONG_TABLES + BEYOND_THE_CACHE,
        softcap=["none"],
        plan=[
            None,
            plan[:0],
            plan[: len(plan) // 2],
            np.full_like(plan, 2**30),
            *for_other_batches,
        ],
        s_aux=WRONG_PER_HEAD,
        dynamic_causal=[I32([1])],
        kv_cache_dtype=["fp4"],
    )


def test_kv_cache():
    good = {"num_blocks": 4, "num_kv_heads": 2, "head_dim": 64, "block_size": 16}
    cache = refuses(
        tecore.KVCache,
        good,
        num_blocks=[-1, 2.5, 2**31 - 1, 2**62],
        num_kv_heads=[0, -2],
        head_dim=[0, 60, 1032],
        block_size=[0, 8, 24],
        dtype=["int8", "bfloat", np.float64],
    )
    refuses(
        cache.write,
        {"key": KEY, "value": KEY, "slot_mapping": I64([0, 1, 63])},
        key=[ones(3, 3, 64), ones(3, 2, 32), KEY.astype(F16)],
        value=unlike(KEY),
        slot_mapping=WRONG_SLOTS,
        watched=[cache.key_cache, cache.value_cache],
    )
    plan = refuses(
        cache.plan,
        {"num_heads": 4, "query_start_loc": STARTS, "seq_lens": LENGTHS, "block_table": TABLE},
        num_heads=[3, 0],
        query_start_loc=[*WRONG_STARTS, [0, 1.5, 3]],
        seq_lens=[*WRONG_LENGTHS, [20, 2**32 + 5]],
        block_table=WRONG_TABLES + BEYOND_THE_CACHE,
        causal=[[True], [True] * 3],
        window=[0, -2],
    )
    good = {"query": QUERY, "plan": plan, "out": sevens(3, 4, 64)}
    per_head = {"alibi_slopes": WRONG_PER_HEAD, "sinks": WRONG_PER_HEAD}
    wrong = {"query": unlike(QUERY), "out": unlike(QUERY), "plan": [None, "plan"], "scale": ["one"]}
    refuses(cache.attend, good, "out", **wrong, **per_head)
    smaller = tecore.KVCache(2, 2, 64, 16)  # it lacks block 2, which the plan reads
    assert fault(smaller.attend, good, "plan", "block_table") is None


def test_unpaged_attention():
    refuses(
        tecore.attention,
        {"query": QUERY, "key": KEY, "value": KEY, "out": sevens(3, 4, 64)},
        "out",
        query=[ones(3, 256), None],
        key=[ones(3, 128), ones(3, 3, 64), ones(3, 2, 32), KEY.astype(F16)],
        value=unlike(KEY),
        out=unlike(QUERY),
        window=[0, -2],
        alibi_slopes=WRONG_PER_HEAD,
        sinks=WRONG_PER_HEAD,
    )
    more_queries_than_keys = {"query": ones(4, 4, 64), "key": KEY, "value": KEY}
    assert fault(tecore.attention, more_queries_than_keys, "query", "key") is None


def test_bfmmla():
    good = {"r0": ones(6), "r1": ones(6), "dst": sevens(16)}
    wrong = {"r0": [ones(2, 3), None], "r1": unlike(ones(6)), "dst": [sevens(12), sevens(15)]}
    refuses(bfmmla.reshape_q_2xk, good, "dst", **wrong)
    good = {
        "a_packed": ones(2, 16),
        "m_rows": [2, 1],
        "b_block": ones(112),
        "c": sevens(4, 8, dtype=F32),
        "accumulate": False,
        "b_stride": 32,
        "phase": "pv",
        "k": 6,
    }
    refuses(
        bfmmla.gemm_rowpairs_x8,
        good,
        "c",
        a_packed=[ones(2, 8), ones(1, 16), ones(2, 16, dtype=F16)],
        m_rows=[[], [2, 0], [2, 3], [2, 2, 2], None],
        b_block=[ones(100), ones(112, dtype=F16)],
        c=[sevens(2, 8, dtype=F32), sevens(4, 7, dtype=F32), sevens(4, 8)],
        b_stride=[-32, 2**62, "32"],
        phase=["kq", None],
        k=[-1, 1.5],
    )


def test_partial_overlap_is_refused():
    memory = sevens(4096)

    def at(offset, *shape):
        return memory[offset : offset + np.prod(shape)].reshape(shape)

    x, rows_later, elements_later = at(0, 3, 16), at(16, 3, 16), at(1, 3, 16)
    bytes_inside = at(8, 3, 8).view(I8)
    norm = {"weight": None, "epsilon": 1e-6}
    static = {"input": x, "scale": np.float32([1]), "azp": None}
    dynamic = {**static, "out": sevens(3, 16, dtype=I8), "scale": at(4, 3, 2).view(F32)}
    rotary = {"positions": I64([1, 2, 3]), "head_size": 16, "cos_sin_cache": ones(4, 16)}
    write = {"key": KEY, "value": KEY, "slot_mapping": I64([0, 1, 2]), "isa": "auto"}
    caches = {"key_cache": at(0, 1, 2, 16, 64), "value_cache": at(1024, 1, 2, 16, 64)}
    attend = {"query": at(0, 3, 4, 64), "key": KEY, "value": KEY, "out": at(64, 3, 4, 64)}
    square = ones(16, 16)
    for name, function, arguments in [
        ("out", ops.rms_norm, {**norm, "out": rows_later, "input": x}),
        ("out", ops.rms_norm, {**norm, "out": elements_later, "input": x}),
        ("out", ops.rms_norm, {**norm, "out": x[::-1], "input": x}),
        ("out", ops.rms_norm, {**norm, "out": at(0, 3, 32)[:, :16], "input": x}),
        ("out", ops.rms_norm, {**norm, "out": x, "input": X, "weight": x[1]}),
        ("residual", ops.fused_add_rms_norm, {**norm, "input": x, "residual": rows_later}),
        ("out", ops.static_scaled_int8_quant, {**static, "out": bytes_inside}),
        ("scale", ops.dynamic_scaled_int8_quant, dynamic),
        ("out", ops.silu_and_mul, {"out": at(4, 3, 8), "input": x}),
        ("key", ops.rotary_embedding, {**rotary, "query": x, "key": rows_later, "is_neox": True}),
        ("out", tecore.Linear(square), {"x": x, "out": rows_later}),
        ("out", tecore.QuantLinear(square), {"x": x, "out": elements_later}),
        ("value_cache", ops.cpu_attn_reshape_and_cache, write | caches),
        ("out", tecore.attention, attend),
        ("dst", bfmmla.reshape_q_2xk, {"r0": at(4, 8), "r1": None, "dst": at(0, 16)}),
    ]:
        assert fault(function, arguments, name) is None, function


def test_interleaved_but_disjoint_views_work(rng):
    both = normal(rng, (5, 64), BF16)
    for left, right in (both[:, :32], both[:, 32:]), (both[:, ::2], both[:, 1::2]):
        expected = reference.rms_norm(left)
        ops.rms_norm(right, left, None, 1e-6)
        expected.check(right)

        expected, total = reference.fused_add_rms_norm(left, right)
        ops.fused_add_rms_norm(left, right, None, 1e-6)
        expected.check(left)
        reference.check_equal(right, total)

        reference.silu_and_mul(left).check(tecore.silu_and_mul(left, out=right[:, :16]))
        weight, levels = normal(rng, (32, 32), BF16), int8s(rng, (32, 32))
        reference.linear(left, weight).check(tecore.Linear(weight)(left, out=right))
        layer = tecore.QuantLinear(levels, np.float32([0.01]))
        reference.quant_linear(left, levels, np.float32([0.01])).check(layer(left, out=right))

    query, key, value, out = np.split(normal(rng, (5, 12, 64), BF16), [4, 6, 8], axis=1)
    tecore.attention(query, key, value, out=out)
    reference.attention(query, key, value).check(out)
