"""Real Ray processes, in a network namespace that has only loopback. Each test's body is in scenes.py."""

import tempfile
from contextlib import closing
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def inside():
    """inside("name", ...) runs that scene."""
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    namespace = pytest.importorskip("tests.cluster.namespace", reason="network namespaces need Linux")
    if obstacle := namespace.obstacle():
        pytest.skip(f"Ray runs only in a network namespace, and none can be made here: {obstacle}")
    from tests.cluster import scenes

    with closing(namespace.Namespace()) as run:
        yield lambda name, *arguments: run(getattr(scenes, name), *arguments)


@pytest.fixture
def models(tiny):
    """The hybrid model whose server owns the shared Ray, and a plain one."""
    return tiny("qwen3next").folder, tiny("llama").folder


def test_answers_are_unchanged_by_the_death_of_a_stage(inside, models):
    inside("stage_dies_mid_answer", models[0])


def test_stages_give_the_bits_of_one_machine_for_a_hybrid_with_a_head(inside, models, headed, tmp_path):
    inside("same_bits", models[0], headed("qwen3next").folder, 2, tmp_path / "saved")


def test_stages_give_the_bits_of_one_machine_with_windows_and_shared_keys(inside, models, tiny, tmp_path):
    inside("same_bits", models[0], tiny("gemma4-small").folder, 3, tmp_path / "saved")


def test_a_stage_that_stays_down_fails_requests_and_later_comes_back(inside, models):
    inside("stage_stays_down", *models)


def test_stages_take_the_largest_machines_and_layers_in_proportion(inside, models):
    inside("machines_share_by_memory", models[0])


def test_a_conversation_returns_to_its_replica(inside, models):
    inside("replicas_keep_conversations", *models)


def test_replicas_keep_keys_errors_and_cancellation(inside, models):
    inside("replicas_keep_the_guard", *models)


def test_a_dead_replica_s_requests_move_or_fail_and_it_is_replaced(inside, models):
    inside("replica_dies_mid_answer", *models)


def test_a_replica_that_cannot_load_says_why_in_one_line(inside, models, tmp_path):
    inside("replica_cannot_load", models[0], tmp_path / "missing.gguf")


def test_a_private_ray_stays_on_loopback_and_needs_its_token(inside, models):
    inside("stays_on_loopback", *models)


def test_no_process_outlives_the_server(inside, models):
    inside("nothing_outlives_the_server", *models)


def test_no_process_outlives_a_server_that_is_killed(inside, models):
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory() as folder:
        inside("nothing_outlives_a_killed_server", models[1], folder)
