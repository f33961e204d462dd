import gc
import socket
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from memra_llm import (
    Cache,
    InvalidError,
    Layout,
    Plane,
    State,
    TryLaterError,
    UnavailableError,
    WaitTimeoutError,
)

PROMPT = list(range(100))


def dense(device="cpu", dtype=torch.bfloat16):
    return Layout.dense(device, dtype, layers=1, kv_heads=2, head_dim=64)


def random_kv(device="cpu", dtype=torch.bfloat16, shape=(128, 2, 64)):
    return [torch.randn(shape, device=device).to(dtype) for _ in "kv"]


def store(cache, scope, kv):
    return cache.store(scope, PROMPT, State(cache.layout, kv)).wait()


def restore(cache, scope, expected, **lookup):
    """Restores PROMPT into new memory, and checks every byte of what the cache says is good."""
    into = [torch.zeros_like(tensor) for tensor in expected]
    with cache.lookup(scope, PROMPT, **lookup) as lease:
        lease.wait()
        restored = lease.restore(State(cache.layout, into)).wait()
    for ours, theirs in zip(into, expected, strict=True):
        good = slice(restored.tokens)
        assert torch.equal(ours[good].view(torch.uint8), theirs[good].view(torch.uint8))
    return restored


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize(("tier", "keyword"), [("device", "device_size"), ("host", "host")])
def test_stored_pages_come_back_bit_for_bit(device, dtype, tier, keyword):
    cache, kv = Cache(dense(device, dtype), **{keyword: "8MiB"}), random_kv(device, dtype)
    scope = cache.load_model("model")
    assert restore(cache, scope, kv).tokens == 0
    stored = store(cache, scope, kv)
    assert (stored.tokens, stored.new_entries) == (96, 6)
    assert cache.probe(scope, torch.tensor(PROMPT)).tokens == 96
    assert restore(cache, scope, kv).tokens_from[tier] == 96
    assert cache.stats()[tier]["hit_tokens"] == 96
    assert 'memra_cache_lookups_total{pod="a"} 2' in cache.prometheus({"pod": "a"})


def test_rows_may_be_head_major_or_in_blocks(device):
    cache = Cache(dense(device), host="8MiB")
    scope = cache.load_model("model")
    kv = [tensor.transpose(0, 1) for tensor in random_kv(device, shape=(2, 128, 64))]
    store(cache, scope, kv)
    pool, blocks = random_kv(device, shape=(8, 32, 2, 64)), [7, 0, 3]
    with cache.lookup(scope, PROMPT) as lease:
        state = State(cache.layout, pool, arrangement="blocks")
        assert lease.restore(state, blocks=blocks).wait().tokens == 96
    assert torch.equal(pool[1][blocks].flatten(0, 1), kv[1][:96])


def test_numpy_arrays_work_and_read_only_ones_are_never_written():
    cache = Cache(dense(dtype=np.float32), host="8MiB")
    scope = cache.load_model("model")
    kv = [tensor.numpy() for tensor in random_kv(dtype=torch.float32)]
    kv[0].flags.writeable = False
    store(cache, scope, kv)
    into = [np.zeros_like(array) for array in kv]
    with cache.lookup(scope, np.array(PROMPT)) as lease:
        with pytest.raises(InvalidError, match="read-only"):
            lease.restore(State(cache.layout, kv))
        lease.restore(State(cache.layout, into)).wait()
    assert np.array_equal(into[0][:96], kv[0][:96])


def test_scopes_do_not_share_and_a_tenant_can_be_purged():
    cache, kv = Cache(dense(), host="8MiB"), random_kv()
    model = cache.load_model("model")
    ours = model.tenant("a")
    store(cache, ours, kv)
    others = [model, model.tenant("b"), ours.namespace("n"), ours.adapter(b"\x01")]
    assert [cache.probe(scope, PROMPT).tokens for scope in others] == [0] * 4
    assert cache.probe(ours.media("image", start=40, end=60), PROMPT).tokens == 32
    assert cache.probe(ours, PROMPT).tokens == 96
    cache.purge("a")
    assert cache.probe(ours, PROMPT).tokens == 0


def test_a_hit_on_recurrent_state_ends_at_its_checkpoint(device):
    planes = [Plane.rows("k", device, "float32", 8), Plane.state("ssm", device, "float32")]
    cache = Cache(Layout(16, planes), host="8MiB")
    scope = cache.load_model("model")
    ours, into = (
        [torch.randn(128, 8, device=device), torch.randn(5, 7, device=device)] for _ in "ab"
    )
    with cache.lookup(scope, PROMPT) as lease:
        assert lease.plan_checkpoints(dropped_suffix=3) == [97]
        assert lease.store(PROMPT[:97], State(cache.layout, ours)).wait().has_checkpoint
    with cache.lookup(scope, PROMPT) as lease:
        assert lease.restore(State(cache.layout, into)).wait().tokens == 97
    assert torch.equal(into[1], ours[1]) and torch.equal(into[0][:97], ours[0][:97])


def test_a_paged_engine_shares_published_blocks(device):
    pool = random_kv(device, shape=(10, 16, 2, 64))
    cache = Cache(dense(device), pool=pool)
    scope = cache.load_model("model")
    with cache.lookup(scope, PROMPT) as lease:
        first, _ = lease.restore_paged()
    with first:
        first.grow(100)
        assert first.publish(PROMPT, reply_tokens=7).wait().tokens == 96
        with cache.lookup(scope, PROMPT) as lease:
            second, ticket = lease.restore_paged()
        assert ticket.wait().tokens == 96 and second.blocks == first.blocks[:6]
        with pytest.raises(TryLaterError):
            second.grow(1000)
        with first.fork(100) as fork:
            assert torch.equal(pool[0][fork.blocks[6], :4], pool[0][first.blocks[6], :4])
            fork.truncate(32)
            assert (fork.tokens, fork.blocks, fork.merge()) == (32, first.blocks[:2], 0)
        assert cache.free_blocks < 10


def test_state_survives_a_restart_for_the_same_weights_only(device, tmp_path):
    tiers, kv = {"host": "8MiB", "disk": tmp_path, "disk_size": "64MiB"}, random_kv(device)
    with Cache(dense(device), **tiers) as cache:
        store(cache, cache.load_model("model", "weights"), kv)
        cache.flush()
        with pytest.raises(TryLaterError, match="in use"):
            Cache(dense(device), **tiers)
    with Cache(dense(device), **tiers) as cache:
        assert restore(cache, cache.load_model("model", "other"), kv).tokens == 0
        scope = cache.load_model("model", "weights")
        assert restore(cache, scope, kv).tokens_from["disk"] == 96
        cache.clear()
        assert cache.probe(scope, PROMPT).tokens_from["disk"] == 96
        cache.clear(all_tiers=True)
        assert cache.probe(scope, PROMPT).tokens == 0


def test_a_damaged_disk_gives_a_shorter_hit(tmp_path, damage):
    tiers, kv = {"host": "8MiB", "disk": tmp_path, "disk_size": "64MiB"}, random_kv()
    with Cache(dense(), **tiers) as cache:
        store(cache, cache.load_model("model", "weights"), kv)
    damage(tmp_path)
    with Cache(dense(), **tiers) as cache:
        assert 0 < restore(cache, cache.load_model("model", "weights"), kv).tokens < 96


def test_two_caches_share_through_redis(redis):
    first, second = (Cache(dense(), host="8MiB", remote=redis) for _ in "ab")
    scope, kv = first.load_model("model", "weights"), random_kv()
    store(first, scope, kv)
    assert first.share(scope, PROMPT).wait() == 96
    restored = restore(second, second.load_model("model", "weights"), kv, remote_timeout=30)
    assert restored.tokens_from["remote"] == 96


def test_other_threads_run_while_a_lease_waits():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache = Cache(dense(), host="8MiB", remote=f"redis://127.0.0.1:{silent.getsockname()[1]}")
        lease = cache.lookup(cache.load_model("model", "weights"), PROMPT, remote_timeout=1)
        assert lease.poll() == "loading"
        waiter, turns = threading.Thread(target=lease.wait), 0
        waiter.start()
        while waiter.is_alive():
            time.sleep(0.005)
            turns += 1
        assert turns > 10 and lease.poll() == "gave_up"


def test_a_share_s_ticket_tells_a_timeout_from_a_failure():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache = Cache(dense(), host="8MiB", remote=f"redis://127.0.0.1:{silent.getsockname()[1]}")
        scope = cache.load_model("model", "weights")
        store(cache, scope, random_kv())
        ticket = cache.share(scope, PROMPT)
        with pytest.raises(WaitTimeoutError):
            ticket.wait(0.01)
        assert not ticket.done()
    with pytest.raises(TryLaterError) as failure:
        ticket.wait()
    assert not isinstance(failure.value, TimeoutError) and ticket.done()
    with pytest.raises(InvalidError, match="already"):
        ticket.wait()


def test_closing_flushes_and_closes_even_if_the_disk_is_too_small(tmp_path):
    cache = Cache(dense(), host="8MiB", disk=tmp_path, disk_size="128KiB")
    for name in "abcd":
        store(cache, cache.load_model(name, "weights"), random_kv())
    with pytest.raises(TryLaterError, match="could not take"):
        cache.close()
    with pytest.raises(InvalidError, match="closed"):
        cache.stats()


def test_every_store_takes_the_length_of_the_reply():
    cache, state = Cache(dense(), host="8MiB"), State(dense(), random_kv())
    scope = cache.load_model("model")
    assert cache.store(scope, PROMPT[:40], state, reply_tokens=7).wait().tokens == 32
    with cache.lookup(scope, PROMPT) as lease:
        assert lease.poll() == "resident"
        assert lease.store(PROMPT, state, reply_tokens=7).wait().tokens == 96


def test_a_lease_pins_its_hit_until_it_is_closed():
    cache = Cache(dense(), host="8MiB")
    scope = cache.load_model("model")
    store(cache, scope, random_kv())
    with cache.lookup(scope, PROMPT) as lease:
        assert cache.stats()["host"]["leased_bytes"] > 0
    assert cache.stats()["host"]["leased_bytes"] == 0
    with pytest.raises(InvalidError, match="closed"):
        lease.wait()
    cache.close()
    cache.close()
    with pytest.raises(InvalidError, match="closed"):
        cache.lookup(scope, PROMPT)


def test_a_state_keeps_its_tensors_allocated_and_no_longer():
    state, array = State(dense(dtype="float32")), np.ones((128, 2, 64), np.float32)
    alive = weakref.ref(array)
    state.bind("k.0", array)
    del array
    gc.collect()
    assert alive() is not None
    del state
    assert alive() is None


@pytest.mark.parametrize("size", [1 << 23, "8MiB", " 8 mib", "8M", "8388.608kB"])
def test_sizes_read_as_they_are_written(size):
    assert Cache(dense(), device_size=size).stats()["device"]["capacity_bytes"] == 1 << 23


def bound(tensor, plane=0, **options):
    State(dense()).bind(plane, tensor, **options)


def looked_up(tokens, **options):
    cache = Cache(dense())
    cache.lookup(cache.load_model("model"), tokens, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Cache(dense(), host="12 pages"), InvalidError, "not a size"),
        (lambda: Cache(dense(), host=-1), InvalidError, "not a size"),
        (lambda: Cache(dense(), hots="1GiB"), TypeError, "hots"),
        (lambda: Cache(dense(), disk="kv"), InvalidError, "disk_size"),
        (lambda: Cache(dense(), eviction="fifo"), InvalidError, "adaptive, lru"),
        (lambda: Cache(dense(), pool=[]), InvalidError, "2 paged planes"),
        (
            lambda: Cache(dense()).lookup(Cache(dense()).load_model("m"), [1]),
            InvalidError,
            "another",
        ),
        (lambda: dense("tpu"), InvalidError, "tpu"),
        (lambda: dense(dtype="float"), InvalidError, "bfloat16"),
        (lambda: State(dense(), random_kv()[:1]), InvalidError, "2 planes"),
        (lambda: bound([1.0]), TypeError, "not a tensor"),
        (lambda: bound(torch.zeros(128, 2, 64)), InvalidError, "holds bf16"),
        (lambda: bound(random_kv()[0][:, 0]), InvalidError, "256 bytes"),
        (lambda: bound(random_kv()[0], "q.0"), InvalidError, "no plane `q.0`"),
        (lambda: bound(random_kv()[0], 2), InvalidError, "no plane 2"),
        (lambda: bound(random_kv()[0], arrangement="ring", first_row=1), InvalidError, "first row"),
        (lambda: looked_up([-1]), InvalidError, "negative"),
        (lambda: looked_up("text"), TypeError, "str"),
        (lambda: looked_up([1], remote_timeout=float("nan")), InvalidError, "seconds"),
    ],
)
def test_bad_input_gets_a_typed_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_folder_that_cannot_be_made_is_unavailable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnavailableError):
        Cache(dense(), host="8MiB", disk=tmp_path / "file/kv", disk_size="64MiB")
