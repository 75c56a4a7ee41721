import pytest

from chats import TEXT, picture, user
from vlm_server.api.cluster import launch, resources
from vlm_server.api.cluster.routing import MAX_CACHE_KEYS, Replica, cache_keys_of, choose
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

CAT, DOG = picture(20, 20, 1), picture(20, 20, 2)
FOLLOW_UP = [{"role": "assistant", "content": "A blot."}, user("Why?")]


def send(replicas, messages, batch_size=32):
    cache_keys = cache_keys_of({"messages": messages})
    replica = choose(replicas, cache_keys, batch_size)
    replica.remember(cache_keys)
    return replica.url


@pytest.fixture
def pair():
    return [Replica("a"), Replica("b")]


def test_a_cache_control_mark_does_not_change_the_keys():
    plain, marked = (
        [user({"type": "image", "source": "a"} | x)] for x in ({}, {"cache_control": {}})
    )
    assert cache_keys_of({"messages": plain}) == cache_keys_of({"messages": marked})


def test_conversations_spread_and_return(pair):
    chats = [[user(CAT, "What?")], [user(DOG, "What?")], TEXT, [user("Hello")]]
    assert [send(pair, chat) for chat in chats] == list("abab")
    assert [send(pair, chat + FOLLOW_UP) for chat in chats[::-1]] == list("baba")
    assert send(pair, [user("Another question", DOG)]) == "b"


@pytest.mark.parametrize(("batch_size", "lead"), [(32, 8), (2, 2)])
def test_an_overloaded_replica_is_passed_over(pair, batch_size, lead):
    assert send(pair, [user(CAT)]) == "a"
    pair[0].open_requests, pair[1].open_requests = 5 + lead - 1, 5
    assert send(pair, [user(CAT)], batch_size) == "a"
    pair[0].open_requests += 1
    assert send(pair, [user(CAT), user(DOG)], batch_size) == "b"
    pair[0].open_requests = 0
    assert send(pair, [user(CAT), user(DOG), *FOLLOW_UP]) == "b"  # which alone has both


def test_the_longest_unused_cache_keys_are_forgotten():
    replica = Replica("a")
    for cache_key in [*range(MAX_CACHE_KEYS), 0, MAX_CACHE_KEYS]:
        replica.remember({cache_key})
    assert replica.cache_keys.keys() == set(range(MAX_CACHE_KEYS + 1)) - {1}


def test_cache_keys_go_by_content_and_salt():
    parts = [{"type": "input_image", "image_url": "a"}, {"image_url": "a", "type": "input_image"}]
    one, other = ({"input": [{"role": "user", "content": [part]}]} for part in parts)
    assert cache_keys_of(one) == cache_keys_of(other)
    assert len(cache_keys_of(one)) == 2
    assert not cache_keys_of(one) & cache_keys_of(one | {"cache_salt": "x"})


@pytest.mark.parametrize("turns", [1, "a", {"a": []}, [[1]], [{"content": [1, None, {"a": {}}]}]])
def test_a_body_of_any_shape_has_cache_keys(turns):
    assert cache_keys_of({"messages": turns, "cache_salt": turns})


@pytest.mark.parametrize(
    ("given", "nodes", "asked", "capacity"),
    [
        ({}, [{"CPU": 16}], {"CPU": 8}, 2),
        ({}, [{"CPU": 4}, {"CPU": 12}], {"CPU": 6}, 2),
        ({}, [{"CPU": 1}], {"CPU": 1}, 1),
        ({"device": "cpu"}, [{"CPU": 4, "GPU": 2}], {"CPU": 2}, 2),
        ({"tensor_parallel_size": 2}, [{"CPU": 8, "GPU": 3}, {"CPU": 8}], {"CPU": 2, "GPU": 2}, 1),
        ({"world_size": 16}, [{"CPU": 99, "neuron_cores": 64}], {"CPU": 16, "neuron_cores": 16}, 4),
    ],
)
def test_what_a_replica_asks_for(given, nodes, asked, capacity):
    settings = Settings(
        **{"data_parallel_size": 2, "ray_address": "auto", "device": "auto"} | given
    )
    assert resources.resources_for(settings, resources.device_for(settings, nodes), nodes) == asked
    assert resources.capacity(asked, nodes) == capacity


@pytest.mark.parametrize(
    ("assigned", "offered", "cores", "threads"),
    [(64, 128, 64, 32), (32, 64, 64, 32), (4, 8, 64, 4), (1, 2, 1, 1)],
)
def test_a_replica_on_a_cluster_gets_its_part_of_the_cores(assigned, offered, cores, threads):
    assert resources.threads_for({"CPU": assigned}, {"CPU": offered}, cores) == threads


def test_without_ray_one_line_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(launch, "find_spec", lambda _: None)
    with pytest.raises(StartError, match=r"^[^\n]*pip install 'vlm-server\[ray\]'$"):
        launch.cluster_app(Settings(data_parallel_size=2)).__enter__()
