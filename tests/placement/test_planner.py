import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError, NoRoomError, UnsupportedError
from plait.graph.state import Paged, Recurrent
from plait.placement.needs import Needs, Weight
from plait.placement.placement import HOST, Device
from plait.placement.planner import Wishes, plan
from plait.quant.layouts import F16
from plait.runtime.capacity import Budget

MIB = 1 << 20


def model(layers=4, experts=100, context=40):
    """In MiB: a table and a head of 20, and for each layer 10 of dense weights, its experts and a part of a context."""

    def weight(name, size, *more):
        return Weight(name, size * MIB, size * MIB, *more)

    weights = [weight("token_embd.weight", 20, 0, "table")]
    for layer in range(layers):
        weights.append(weight(f"blk.{layer}.attn_q.weight", 10, layer))
        weights += [weight(f"blk.{layer}.ffn_up_exps.weight", experts, layer, "experts")] * bool(experts)
    weights.append(weight("output.weight", 20, layers - 1))
    return Needs(layers, weights, [Paged(layer, 1, 32, 32) for layer in range(layers)], context * MIB)


def planned(needs, *gpus, host=10_000, **wishes):
    devices = [Device("cpu", host * MIB), *(Device(f"cuda:{n}", free * MIB) for n, free in enumerate(gpus))]
    return plan(needs, devices, Wishes(**wishes))


def on_host(placement):
    return [re.sub(r"blk\.|\.weight|ffn_up_|attn_", "", name) for name, home in placement.weights.items() if not home]


EXPERTS = ["0.exps", "1.exps", "2.exps", "3.exps"]


@pytest.mark.parametrize(
    ("free", "moved"),
    [
        (520, []),
        (519, EXPERTS[:1]),
        (220, EXPERTS[:3]),
        (120, EXPERTS),
        (119, ["token_embd", *EXPERTS]),
        (99, ["token_embd", "0.q", *EXPERTS]),
        (39, ["token_embd", "0.q", "0.exps", "1.q", "1.exps", "2.q", "2.exps", "3.q", "3.exps", "output"]),
    ],
)
def test_experts_leave_first_then_tables_then_layers(free, moved):
    assert on_host(planned(model(), free, expert_cache=0)) == moved


def test_a_longer_context_displaces_experts():
    assert on_host(planned(model(context=200), 520, expert_cache=0)) == EXPERTS[:2]


def test_the_flags_move_what_they_name():
    assert on_host(planned(model(), 1000, cpu_moe=2)) == EXPERTS[:2]
    assert on_host(planned(model(), 1000, cpu_moe=99)) == EXPERTS
    assert on_host(planned(model(), 1000, gpu_layers=3)) == ["token_embd", "0.q", "0.exps"]
    assert planned(model(), 1000, gpu_layers=0).used == [HOST]
    overrides = [(re.compile(r"blk\.1\.ffn"), 1), (re.compile("exps"), HOST)]
    assert on_host(planned(model(), 1000, overrides=overrides)) == ["0.exps", "2.exps", "3.exps"]


def test_gpus_share_the_layers_in_proportion_to_their_memory():
    placement = planned(model(layers=40), 30_000, 10_000)
    assert [part.layers for part in placement.parts.values()] == [range(0), range(30), range(30, 40)]
    assert placement.head == 2


def test_spare_gpu_memory_caches_the_experts_if_ram_can_hold_them_all():
    placement = planned(model(), 320)
    assert (placement.used, placement.parts[1].budget, placement.parts[HOST].lent) == ([1], 200 * MIB, 400 * MIB)
    assert on_host(planned(model(), 320, host=399)) == EXPERTS[:2]
    assert on_host(planned(model(), 200)) == EXPERTS


def test_a_given_cache_is_in_front_of_the_experts_that_cpu_moe_names():
    part = planned(model(), 1000, cpu_moe=1, expert_cache=25 * MIB).parts[1]
    assert (part.cached, part.budget, part.experts) == ({"blk.0.ffn_up_exps.weight"}, 25 * MIB, 300 * MIB)


def test_the_host_reads_experts_from_the_file_only_when_it_must_or_is_told_to():
    assert not planned(model(), host=1000).parts[HOST].cached
    assert planned(model(), host=1000, expert_cache=50 * MIB).parts[HOST].budget == 50 * MIB
    part = planned(model(), host=200).parts[HOST]
    assert len(part.cached) == 4 and 0 < part.budget <= 120 * MIB
    assert planned(model(), 120, host=200).parts[HOST].cached


@pytest.mark.parametrize(
    ("gpus", "options", "error", "message"),
    [
        ((), {"host": 200, "expert_cache": 0}, NoRoomError, "weights need 480 MiB of memory, and 200 MiB is free"),
        ((), {"host": 70}, NoRoomError, "and 70 MiB is free"),
        ((120,), {"host": 399, "expert_cache": 0}, NoRoomError, "400 MiB of memory, beyond the 80 MiB placed on GPUs"),
        ((120,), {"overrides": [(re.compile("exps"), 1)]}, NoRoomError, "cuda:0 .* take 400 MiB, and 120 MiB is free"),
        ((), {"overrides": [(re.compile("expz"), 0)]}, InputError, "'expz' matches none"),
    ],
)
def test_a_refusal_gives_the_numbers(gpus, options, error, message):
    with pytest.raises(error, match=message):
        planned(model(), *gpus, **options)


def test_a_cache_for_no_experts_is_refused():
    with pytest.raises(UnsupportedError, match="no experts"):
        planned(model(experts=0), expert_cache=MIB)


def test_the_plan_in_words():
    assert list(planned(model(), 1000, 1, gpu_layers=3, cpu_moe=2).lines()) == [
        "cpu: layer 0, 230 MiB of weights (200 MiB are experts); 10,000 MiB free",
        "cuda:0: layers 1 to 3, 250 MiB of weights (200 MiB are experts); 1,000 MiB free",
        "cuda:1: nothing; 1.00 MiB free",
    ]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.builds(model, st.integers(1, 9), st.sampled_from([1, 30, 100]), st.integers(0, 300)),
    st.lists(st.integers(0, 700), max_size=3),
    st.none() | st.integers(0, 10),
    st.integers(0, 10),
    st.sampled_from([None, 0, 50 * MIB]),
)
def test_any_plan_keeps_to_memory_and_to_the_flags(needs, gpus, gpu_layers, cpu_moe, expert_cache):
    placement = planned(needs, *gpus, gpu_layers=gpu_layers, cpu_moe=cpu_moe, expert_cache=expert_cache)
    homes = [number for number, part in placement.parts.items() for _ in part.layers]
    assert [layer for part in placement.parts.values() for layer in part.layers] == list(range(needs.layers))
    assert placement.states == {state: homes[state.layer] for state in needs.states}
    assert gpu_layers is None or sum(map(bool, homes)) <= gpu_layers
    for number, free in enumerate(gpus, 1):
        part = placement.parts[number]
        whole = [w for w in needs.weights if placement.weights[w.name] == number and w.name not in part.cached]
        context = needs.context_bytes * homes.count(number) // needs.layers
        assert sum(weight.size for weight in whole) + part.budget + context <= free * MIB
        experts = [weight.layer for weight in whole if weight.role == "experts"]
        assert min(experts, default=cpu_moe) >= cpu_moe
        if experts and not expert_cache:
            assert sum(map(bool, homes)) == min(needs.layers, 99 if gpu_layers is None else gpu_layers)


@pytest.mark.parametrize("other", [Paged(1, 2, 64, 64), Paged(1, 2, 64, 64, window=128), Recurrent(1, "scan", 1 << 18)])
def test_the_room_left_for_a_context_holds_it(other):
    budget = Budget([Paged(0, 2, 64, 64), other], F16, True, 512)
    room = budget.least(4096, 65, 8)
    capacity, smaller = (budget.divide(4096, 65, 211, free, None) for free in (room, room * 3 // 4))
    assert capacity.size == 4096 and capacity.slots >= 8
    assert smaller.size < 4096 or smaller.slots < 8
