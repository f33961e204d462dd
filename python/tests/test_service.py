import hashlib
import json
import subprocess
import time
from importlib.metadata import distribution

import pytest
import torch

from memra_llm import (
    Cache,
    InvalidError,
    Layout,
    Owner,
    Plane,
    Rank,
    Scheduler,
    State,
    TryLaterError,
    WaitTimeoutError,
)

DIGESTS = [hashlib.sha256(bytes([page])).digest() for page in range(4)]


@pytest.fixture
def socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "memra"
    with Owner(path, host="16MiB"):
        yield path


def hybrid(device, ranks=1):
    """A full layer that each rank has a shard of, and a window that all have alike."""
    full = [Plane.rows(f"full@{n}", device, "bfloat16", 256).on_ranks(n) for n in range(ranks)]
    window = Plane.rows("window", device, "bfloat16", 256, window=16, group=1).on_ranks(
        0, count=ranks
    )
    return Layout(16, [*full, window], digest_keys=True)


def blocks(device, fill=torch.randn):
    return fill(8, 16, 256, device=device).bfloat16()


def bound(layout, rank, full, window):
    state = State(layout)
    state.bind(f"full@{rank}", full, arrangement="blocks")
    state.bind("window", window, arrangement="blocks")
    return state


def test_each_rank_restores_its_own_shard_by_digests_groups_and_a_start(socket, device):
    layout = hybrid(device, ranks=2)
    scheduler, ranks = Scheduler(socket, layout), [Rank(socket, layout, n) for n in (0, 1)]
    scope, shards, window = (
        scheduler.scope("m", "1"),
        [blocks(device) for _ in ranks],
        blocks(device),
    )
    stored = layout.digest_prompt(DIGESTS, 48)
    job, ticket = scheduler.lookup(scope, stored).store(stored, checkpoint={})
    for n, rank in enumerate(ranks):
        assert scheduler.probe(scope, layout.digest_prompt(DIGESTS, 50)).tokens == 0
        rank.store(job, bound(layout, n, shards[n], window), blocks=[[1, 2, 3], [0, 0, 7]])
    assert ticket.wait().has_checkpoint

    with scheduler.lookup(scope, layout.digest_prompt(DIGESTS, 50)) as lease:
        job, ticket = lease.restore(after=16)
    into = [(blocks(device, torch.zeros), blocks(device, torch.zeros)) for _ in ranks]
    tickets = [
        rank.restore(job, bound(layout, n, *into[n]), blocks=[[6, 5, 4], [0, 0, 2]], after=16)
        for n, rank in enumerate(ranks)
    ]
    assert [each.wait().tokens for each in [ticket, *tickets]] == [48] * 3
    for shard, (full, windowed) in zip(shards, into, strict=True):
        assert full[[5, 4]].equal(shard[[2, 3]]) and not full[6].any()
        assert windowed[2].equal(window[7]) and not windowed[0].any()
    assert scheduler.stats()["host"]["hit_tokens"] == 32


def test_a_cache_of_one_process_takes_digests_groups_and_a_start_too(device):
    layout, full, window = hybrid(device), blocks(device), blocks(device)
    cache = Cache(layout, host="16MiB")
    scope, tables = cache.load_model("m"), torch.tensor([[1, 2], [0, 5]])
    stored = layout.digest_prompt(DIGESTS, 32)
    cache.store(scope, stored, bound(layout, 0, full, window), blocks=tables).wait()
    into = blocks(device, torch.zeros), blocks(device, torch.zeros)
    with cache.lookup(scope, layout.digest_prompt(DIGESTS, 33)) as lease:
        assert lease.restore(bound(layout, 0, *into), blocks=tables, after=16).wait().tokens == 32
    assert into[0][2].equal(full[2]) and into[1][5].equal(window[5]) and not into[0][1].any()


def test_events_carry_digests_and_parents(socket):
    layout = hybrid("cpu")
    scheduler, prompt = Scheduler(socket, layout), layout.digest_prompt(DIGESTS, 32)
    taken = scheduler.take_events()
    assert taken.is_snapshot and taken.events == []
    job, _ = scheduler.lookup(scheduler.scope("m", "1"), prompt).store(prompt)
    state = bound(layout, 0, blocks("cpu"), blocks("cpu"))
    with Rank(socket, layout) as rank:
        rank.store(job, state, blocks=[[0, 1], [0, 1]]).wait()
    taken = scheduler.take_events()
    first, second = taken.events
    assert not taken.is_snapshot and [first.digest, second.digest] == DIGESTS[:2]
    assert (first.fingerprint, second.parent, second.tier) == (b"1", first.id, "host")
    scheduler.clear()
    removed = {event.id for event in scheduler.take_events().events if not event.stored}
    assert removed == {first.id, second.id}


def test_a_ticket_can_time_out_and_gives_its_result_once(socket):
    layout = hybrid("cpu")
    scheduler, prompt = Scheduler(socket, layout), layout.digest_prompt(DIGESTS, 16)
    job, ticket = scheduler.lookup(scheduler.scope("m", "1"), prompt).store(prompt)
    with pytest.raises(WaitTimeoutError):
        ticket.wait(0.01)
    assert not ticket.done()
    Rank(socket, layout).store(job, bound(layout, 0, blocks("cpu"), blocks("cpu")), blocks=[0])
    assert ticket.wait().tokens == 16
    with pytest.raises(InvalidError, match="already"):
        ticket.wait()


def test_a_ticket_whose_owner_has_gone_has_not_timed_out(tmp_path_factory):
    socket, layout = tmp_path_factory.mktemp("s") / "memra", hybrid("cpu")
    with Owner(socket, host="16MiB", job_timeout=60):
        scheduler, prompt = Scheduler(socket, layout), layout.digest_prompt(DIGESTS, token_count=16)
        _, ticket = scheduler.lookup(scheduler.scope("m", "1"), prompt).store(prompt)
    with pytest.raises(TryLaterError) as failure:
        ticket.wait(30)
    assert not isinstance(failure.value, TimeoutError)


def test_a_store_with_no_job_still_says_how_much_is_cached(socket):
    layout = hybrid("cpu")
    scheduler, prompt = Scheduler(socket, layout), layout.digest_prompt(DIGESTS, 16)
    lease = scheduler.lookup(scheduler.scope("m", "1"), prompt)
    job, _ = lease.store(prompt)
    no_job, ticket = lease.store(prompt)
    assert no_job is None and ticket.done() and ticket.wait().tokens == 0
    with Rank(socket, layout) as rank:
        rank.store(job, bound(layout, 0, blocks("cpu"), blocks("cpu")), blocks=[0]).wait()
    no_job, ticket = lease.store(prompt)
    assert no_job is None and ticket.wait().tokens == 16


def test_the_status_command_prints_what_stats_gives(socket):
    scheduler = Scheduler(socket, hybrid("cpu"))
    (program,) = (file for file in distribution("memra-llm").files if file.name == "memra-cache")
    printed = subprocess.check_output([program.locate(), "status", "--json", "--socket", socket])
    assert json.loads(printed) == scheduler.stats()


def test_a_later_call_gives_its_result_or_its_error_through_a_ticket(socket, device):
    layout, full, into = hybrid(device), blocks(device), blocks(device, torch.zeros)
    scheduler, rank = Scheduler(socket, layout), Rank(socket, layout)
    scope, prompt = scheduler.scope("m", "1"), layout.digest_prompt(DIGESTS, 16)
    job, _ = scheduler.lookup(scope, prompt).store_later(prompt, checkpoint={}).wait()
    queued = rank.store_later(job, bound(layout, 0, full, blocks(device)), blocks=[3])
    assert queued.wait().wait().tokens == 16
    with pytest.raises(InvalidError, match="already"):
        queued.wait()

    lease = scheduler.lookup(scope, layout.digest_prompt(DIGESTS, 17))
    state = bound(layout, 0, into, blocks(device))
    with pytest.raises(InvalidError, match="full@0"):
        rank.restore_later(lease.restore()[0], state, blocks=[8]).wait()
    assert rank.restore_later(lease.restore()[0], state, blocks=[5]).wait().wait().tokens == 16
    assert into[5].equal(full[3])


def test_lookups_miss_while_the_owner_is_gone_and_hit_its_successor_s_disk(tmp_path_factory):
    folder, layout = (
        tmp_path_factory.mktemp("s"),
        Layout(16, [Plane.rows("k", "cpu", "bfloat16", 256)]),
    )
    socket, tiers, prompt = (
        folder / "memra",
        {"disk": folder / "kv", "disk_size": "64MiB"},
        range(40),
    )
    with Owner(socket, host="16MiB", **tiers) as owner:
        scheduler = Scheduler(socket, layout)
        scope = scheduler.scope("m", "1")
        job, _ = scheduler.lookup(scope, prompt).store(prompt)
        with Rank(socket, layout) as rank:
            rank.store(job, State(layout, [blocks("cpu").flatten(0, 1)])).wait()
    assert not owner.running and scheduler.lookup(scope, prompt).tokens == 0
    with pytest.raises(TryLaterError):
        scheduler.stats()
    with Owner(socket, host="16MiB", **tiers):
        deadline = time.monotonic() + 30
        while not scheduler.connected and time.monotonic() < deadline:
            time.sleep(0.01)
        assert scheduler.lookup(scope, prompt).wait() == 32


def test_mistakes_are_refused_with_the_reason(socket):
    layout = hybrid("cpu")
    scheduler = Scheduler(socket, layout)
    for reason, mistake in {
        "another layout": lambda: Scheduler(socket, hybrid("cpu", ranks=2)),
        "rank 1 has no plane": lambda: Rank(socket, layout, 1),
        "a job has 16 bytes, not 3": lambda: scheduler.cancel(b"job"),
        "a digest has 32 bytes, not 5": lambda: layout.digest_prompt([b"short"], 16),
        "go together": lambda: Owner(socket, host="1MiB", disk="kv"),
    }.items():
        with pytest.raises(InvalidError, match=reason):
            mistake()
