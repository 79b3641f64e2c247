"""The search and its verdicts, on made-up timings so that no result depends on a clock."""

import math

import numpy as np
import pytest

from tecore.catalog.op import Use
from tecore.catalog.spec import Spec
from tecore.models import read_model
from tecore.runtime import tune_logs
from tecore.targets import parse_target
from tecore.tuning import tasks, verdict
from tecore.tuning.budget import headroom, share
from tecore.tuning.moves import Moves
from tecore.tuning.search import Search, changes, key_of
from tecore.tuning.tasks import ExpertCounts

REGIMES = "decode", "prefill"


def matmul(tokens, n=64, k=64):
    return tasks.of_use(Spec("linear", "float32"), Use({"n": n, "k": k}), tokens)


CASES = matmul([1, 512]).cases


@pytest.fixture(scope="module")
def space():
    return Moves.of(Spec.of("linear", "float32", n=4096, k=4096), parse_target("avx2"))


def test_moves_stay_within_the_registers(space):
    moved = [{**space.default, **move.changes} for move in space.around(space.default)]
    assert space.resolve(moved) == moved
    areas = {config["tile_rows"] * config["tile_columns"] for config in moved}
    assert 8 * 8 <= min(areas) <= max(areas) <= 12 * 8  # of 12 accumulators with 8 lanes


def test_the_search_climbs_from_a_poor_start_to_each_regimes_optimum(space):
    poor = {"tile_rows": 2, "tile_columns": 8, "unroll": 1, "block_rows": 48, "decode_steps": 2048}
    goal = {"tile_rows": 4, "tile_columns": 24, "unroll": 8, "block_rows": 96, "decode_steps": 128}

    def cost(config, regime):
        mine = [name for name in goal if space.knobs[name].regime in (regime, "both")]
        return 1 + 0.2 * sum(abs(math.log2(config[name] / goal[name])) for name in mine)

    search, tried = Search(space, {**space.default, **poor}, REGIMES, seed=0), []
    while len(tried) < 120:
        (config,) = search.propose(1, live=len(tried) % 2 == 0)
        tried.append(key_of(config))
        speedups = {each: cost(search.best, each) / cost(config, each) for each in REGIMES}
        search.observe(config, speedups)
        if math.prod(speedups.values()) > 1.001:
            search.accept(config)
    assert search.best.items() >= goal.items()
    assert len(set(tried)) == len(tried)


def test_a_seed_repeats_a_search_and_a_resumed_one_repeats_nothing(space):
    def first(seed, tried=()):
        return Search(space, space.default, REGIMES, seed, tried).propose(8, live=True)

    assert first(1) == first(1) != first(2)
    assert not any(config in first(1) for config in first(1, tried=first(1)))


def test_a_regime_that_was_not_asked_for_keeps_its_knobs(space):
    search = Search(space, space.default, ["decode"], 0)
    proposed = [*search.propose(30, live=True), *search.propose(30, live=False)]
    turned = {name for config in proposed for name in changes(config, space.default)}
    assert {space.knobs[name].regime for name in turned} == {"decode", "both"}


@pytest.mark.parametrize(("has_amx", "allowed"), [(True, 1), (True, 0), (False, 1)])
def test_a_search_on_amx_and_one_without_it_leave_each_others_knobs_alone(has_amx, allowed):
    space = Moves.of(Spec.of("quant_linear", "bfloat16"), parse_target("avx512-bf16"), has_amx)
    search = Search(space, start := {**space.default, "amx": allowed}, REGIMES, 0)
    proposed = [*search.propose(40, live=True), *search.propose(10, live=False)]
    turned = {name for config in proposed for name in changes(config, start)}
    assert {name.startswith("amx_") for name in turned} == {bool(has_amx and allowed)}


def test_the_choices_of_grouped_weights_are_among_the_first_trials():
    spec = Spec.of("grouped_linear", "float32").varied(weights="Q4_0")
    space = Moves.of(spec, parse_target("avx2"))
    search = Search(space, space.default, REGIMES, 0)
    for live, wanted in (True, {"pack_cost", "grain"}), (False, {"unpack_tiles", "streams"}):
        turned = {name for each in search.propose(12, live) for name in changes(each, search.best)}
        assert wanted <= turned
        assert {space.knobs[name].live for name in turned} == {live}


def timings(rng, *seconds, noise=0.002):
    return [list(each * np.exp(rng.normal(0, noise, 21))) for each in seconds]


@pytest.mark.parametrize(
    ("challenger", "kept"),
    [((0.9, 0.9), 1), ((0.9, 1.0), 1), ((0.995, 0.995), 0), ((0.5, 1.05), 0), ((1.1, 1.1), 0)],
)
def test_a_winner_must_gain_and_lose_no_case(rng, challenger, kept):
    assert verdict.choose(CASES, [timings(rng, 1, 1), timings(rng, *challenger)]) == kept


def test_noise_alone_rarely_makes_a_winner(rng):
    contests = ([timings(rng, 1, 1, noise=0.2) for _ in range(2)] for _ in range(300))
    assert sum(verdict.choose(CASES, each) for each in contests) <= 9


def test_a_guard_can_veto_but_not_win(rng):
    cases = matmul([1]).cases
    assert [(case.regime, case.guard) for case in cases] == [("decode", False), ("prefill", True)]
    for challenger, kept in ((1, 0.5), 0), ((0.5, 1.1), 0), ((0.9, 1), 1):
        assert verdict.choose(cases, [timings(rng, 1, 1), timings(rng, *challenger)]) == kept


def test_the_config_in_use_stays_until_it_is_beaten_or_slower_than_the_default(rng):
    for in_use, challenger, kept in (0.8, 0.9, 1), (0.8, 0.7, 2), (1.1, 1.05, 0):
        contest = [timings(rng, each, each) for each in (1, in_use, challenger)]
        assert verdict.choose(CASES, contest, current=1) == kept


def test_a_resumed_run_gives_its_time_to_what_has_had_least():
    weights = {"a": 1, "b": 1}
    assert share("ab", weights, {"a": 0, "b": 0}, 60) == 30
    assert share("ab", weights, {"a": 0, "b": 20}, 60) == 40
    assert share("ab", weights, {"a": 100, "b": 0}, 60) == 0


def test_time_goes_by_share_of_the_step_and_distance_from_the_limit():
    often, once = (matmul([1, 512])._replace(calls=calls).task(1) for calls in (3, 1))
    least = {often: [1, 10], once: [1, 10]}
    assert headroom(least) == pytest.approx({often: 0.225, once: 0.075})
    near_and_far = headroom(least, {often: [1.25, 12.5], once: [4.25, 42.5]})
    assert near_and_far == pytest.approx({often: 0.75 / 8, once: 3.25 / 8})


def test_a_model_has_one_task_for_each_record():
    found = tasks.of_model(read_model("llama-2-7b"), "bfloat16", True, [1, 512])
    calls = {workload.record: workload.calls for workload in found}
    assert calls[Spec.of("matmul", "int8", n=4096, k=11008)] == 32
    assert calls[Spec.of("matmul", "bfloat16", n=32000, k=4096)] == 1
    assert calls[Spec.of("attention", "bfloat16", head_dim=128, heads=32, kv_heads=32)] == 32
    assert len(calls) == len(found) == 14
    assert "cache_write" not in {workload.cases[0].spec.op for workload in found}


def test_experts_are_timed_with_the_models_rows_for_each():
    spec, sizes = Spec("routed_linear", "bfloat16"), {"n": 128 * 1536, "k": 64}
    workload = tasks.of_use(spec, Use(sizes), [1, 512])._replace(routing=ExpertCounts(128, 8))
    task = workload.task(2)
    prefill = task.cases[1].sample().arguments
    assert len(prefill["ids"]) / prefill["experts"] == 512 * 8 / 128
    assert [work.flops * task.scale for work in task.work] == [
        2 * tokens * 8 * 1536 * 64 for tokens in (1, 512)
    ]
    assert task.record == Spec.of("matmul", "bfloat16", **sizes)


def test_wide_matmuls_of_one_depth_are_timed_on_the_same_arrays():
    wide, wider = (matmul([1], n, 8192).task(1) for n in (1536, 3072))
    assert wide.cases == wider.cases
    assert (wide.scale, wider.scale, wider.record["n"]) == (4, 8, 3072)
    deeper = matmul([1], 3072, 16384).task(1)
    shared, alone = tasks.merged([wide, deeper, wider], lambda task: "the default")
    assert (shared.twins, alone.twins) == ((wider,), ())
    assert len(tasks.merged([wide, wider], lambda task: task.record)) == 2


def test_shipped_records_need_their_cpu_their_heads_and_about_their_threads():
    for record in tune_logs.shipped_records():
        machines = (record.cpu, 4), (record.cpu, 5), ("AMD EPYC (family 26, model 2)", 1)
        used = [
            record in tune_logs.ranked([], record.spec, record.target, cpu, times * record.threads)
            for cpu, times in machines
        ]
        assert used == [True, False, False]
        other_heads = record.spec.hinted(heads=7, kv_heads=7)
        assert not tune_logs.ranked([], other_heads, record.target, record.cpu, record.threads)


def test_a_record_that_serves_decoder_and_the_single_ops_counts_for_both():
    shared, own = matmul([1])._replace(calls=3), matmul([1], n=128)._replace(calls=3)
    assert [workload.calls for workload in tasks.of_both([shared, own], [shared])] == [6, 3]


def test_a_matmul_is_tuned_for_a_few_rows_unless_told_otherwise():
    norm = tasks.of_use(Spec("rms_norm", "float32"), Use({"hidden": 64}), None)
    assert [case.tokens for case in norm.cases] == [1, 16, 48, 512]
    assert [case.tokens for case in matmul(None).cases] == [1, 2, 4, 5, 8, 16, 48, 512]
    assert [case.tokens for case in matmul([3, 64]).cases] == [3, 64]
