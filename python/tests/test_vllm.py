"""The connector in the real vLLM. An engine's first run of a prompt is the uncached one."""

import importlib.util
import random
import shutil
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_harness import ON_GPU
from vllm_harness.engine import Engine, EngineError

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="vLLM is not installed"
)

HOST = {"host": "32MiB"}
EVENTS = {"enable_kv_cache_events": True, "publisher": "null"}


def prompt(seed, length=140):
    return random.Random(seed).choices(range(3, 256), k=length)


def on_disk(folder):
    return HOST | {"disk": str(folder), "disk_size": "256MiB"}


@contextmanager
def running(model, settings, **arguments):
    with closing(Engine()) as engine:
        engine.begin("start", model, settings, **arguments)
        yield engine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with closing(Engine()) as maker:
        yield lambda kind, seed=0, folder=None: maker.save_model(
            kind, folder or tmp_path_factory.mktemp(kind), seed
        )


@pytest.fixture(scope="module")
def dense(model):
    """Its blocks hold two prompts of 192 tokens, and not their replies."""
    with running(
        model("dense"), HOST, num_gpu_blocks_override=13, kv_events_config=EVENTS
    ) as engine:
        yield engine


def assert_hits(engine, tokens, expected):
    """Runs a prompt cold, and again with only Memra to help. It returns the reply."""
    (cold,) = engine.generate([tokens])
    engine.forget()
    (again,) = engine.generate([tokens])
    engine.forget()
    assert (cold.cached, again.cached) == (0, expected)
    assert again.tokens == cold.tokens
    return cold.tokens


def assert_next_turn_hits(engine, tokens, reply_tokens, follow_up):
    """The first turn's reply must be what takes it past 128 tokens."""
    (first,) = engine.generate([tokens], reply_tokens)
    turn = tokens + first.tokens + follow_up
    engine.forget()
    (second,) = engine.generate([turn])
    assert second.cached == 128
    assert engine.generate([turn], salt="cold") == [(second.tokens, 0)]


def assert_needs_its_blocks(engine, tokens, reply):
    zeroed = engine.generate_on_zeros(tokens)
    engine.forget()
    assert zeroed.cached > 0 and zeroed.tokens != reply


def test_a_host_hit_gives_the_uncached_tokens_and_zeroed_pages_do_not(dense):
    assert_needs_its_blocks(dense, prompt(1), assert_hits(dense, prompt(1), 128))


def test_a_hit_leaves_a_token_to_compute(dense):
    assert_hits(dense, prompt(2, 128), 96)


def test_another_salt_misses(dense):
    for salt, cached in (("a", 0), ("b", 0), (None, 0), ("a", 128)):
        assert dense.generate([prompt(3)], 1, salt)[0].cached == cached
        dense.forget()


def test_only_what_vllm_lacks_is_loaded(dense):
    reply = assert_hits(dense, prompt(4), 128)
    dense.generate([prompt(4)[:70]], 1)
    before = dense.figures()["hit_tokens/host"]
    assert dense.generate([prompt(4)]) == [(reply, 128)]
    assert dense.figures()["hit_tokens/host"] - before == 64


def test_the_next_turn_hits_the_reply(dense):
    assert_next_turn_hits(dense, prompt(5, 126), 4, prompt(6, 10))


def test_a_running_request_takes_no_room_on_the_host(dense):
    assert dense.stored_while_running(prompt(20)) == (0, 128 * 1024)


def test_a_prompt_is_stored_at_once_if_vllm_s_own_prefix_cache_is_off(model):
    with running(model("dense"), HOST, enable_prefix_caching=False) as engine:
        assert engine.stored_while_running(prompt(20)) == (128 * 1024, 128 * 1024)


def test_a_page_that_is_damaged_in_host_memory_fails_its_load_and_is_recomputed(dense):
    dense.forget(reset_connector=True)
    reply = assert_hits(dense, prompt(19), 128)
    before = dense.figures()["failed_loads"]
    dense.damage_host_memory()
    assert dense.generate([prompt(19)])[0].tokens == reply
    assert dense.figures()["failed_loads"] == before + 1
    dense.forget()
    assert dense.generate([prompt(19)]) == [(reply, 128)]


def test_a_preempted_request_resumes_from_the_host(dense):
    prompts = [prompt(7, 190), prompt(8, 192)]
    alone = [dense.generate([each], 6, "alone")[0].tokens for each in prompts]
    dense.forget()
    before = dense.figures()["hit_tokens/host"]
    assert [reply.tokens for reply in dense.generate(prompts, 6)] == alone
    assert dense.count_preempted() == 1
    assert dense.figures()["hit_tokens/host"] > before


def test_an_abort_under_a_store_or_a_load_frees_every_block_and_spoils_nothing(dense):
    # With asynchronous scheduling, a step's blocks count as computed only in a later step.
    assert dense.abort_after(prompt(9), 3) == "RUNNING"
    dense.forget()
    assert dense.abort_after(prompt(9) + prompt(10), 1) == "WAITING_FOR_REMOTE_KVS"
    dense.forget()
    (hit,) = dense.generate([prompt(9) + prompt(10)])
    assert hit.cached == 128
    assert dense.generate([prompt(9) + prompt(10)], salt="cold") == [(hit.tokens, 0)]


@pytest.mark.skipif(ON_GPU, reason="with any connector, vLLM cannot reset under a queued step")
def test_vllm_s_prefix_cache_can_be_reset_under_a_store(dense):
    (cold,) = dense.generate([prompt(11)], salt="cold")
    assert dense.reset_under_a_store(prompt(11)).tokens == cold.tokens


@pytest.mark.parametrize("how", ["forget", "sleep_and_wake"])
def test_a_reset_or_a_sleep_empties_it_only_if_asked(dense, how):
    (cold,) = dense.generate([prompt(how)])
    for reset_connector, cached in ((False, 128), (True, 0), (False, 128)):
        getattr(dense, how)(reset_connector)
        assert dense.generate([prompt(how)]) == [(cold.tokens, cached)]


@pytest.mark.skipif(not ON_GPU, reason="only a GPU's pool is mapped, and unmapped in sleep")
def test_vllm_s_default_pool_hits_after_it_is_unmapped_in_sleep(model):
    with running(
        model("dense"), HOST, kv_cache_memory_bytes=None, enable_sleep_mode=True
    ) as engine:
        reply = assert_hits(engine, prompt(1), 128)
        engine.sleep_and_wake(reset_connector=False)
        assert engine.generate([prompt(1)]) == [(reply, 128)]


def test_events_name_the_host_s_pages_as_vllm_names_its_own(dense):
    def pages(events, medium):
        stored = [e for e in events if e["type"] == "BlockStored" and e["medium"] == medium]
        return (
            stored[0]["parent_block_hash"],
            [block for event in stored for block in event["block_hashes"]],
            [token for event in stored for token in event["token_ids"]],
            [keys for event in stored for keys in event["extra_keys"]],
        )

    dense.forget(reset_connector=True)
    dense.take_events()
    dense.generate([prompt(12)], 1, "salt")
    events = dense.take_events()
    _, hashes, tokens, _ = pages(events, "CPU")
    assert pages(events, "CPU") == pages(events, "GPU") and tokens == prompt(12)[:128]
    dense.forget(reset_connector=True)
    (removed,) = (event for event in dense.take_events() if event["type"] == "BlockRemoved")
    assert (removed["medium"], set(removed["block_hashes"])) == ("CPU", set(hashes))


def test_the_lower_tiers_survive_a_restart_but_not_damage_or_other_weights(
    model, tmp_path, damage, redis
):
    weights, tokens, remote = (
        model("dense"),
        prompt(13, 300),
        {"remote": redis, "remote_timeout": 30},
    )
    with running(weights, on_disk(tmp_path / "kv") | remote) as engine:
        (cold,) = engine.generate([tokens])
    shutil.copytree(tmp_path / "kv", tmp_path / "damaged")
    damage(tmp_path / "damaged")

    with (
        running(weights, on_disk(tmp_path / "kv"), kv_events_config=EVENTS) as restarted,
        running(weights, on_disk(tmp_path / "damaged")) as damaged,
        running(weights, HOST | remote) as elsewhere,
    ):
        assert restarted.generate([tokens]) == [(cold.tokens, 288)]
        assert restarted.figures()["hit_tokens/disk"] == 288
        assert [event.get("medium") for event in restarted.take_events()].count("STORAGE") == 9
        (reply,) = damaged.generate([tokens])
        assert reply.tokens == cold.tokens and reply.cached < 288
        assert damaged.figures()["checksum_failures"] > 0
        assert elsewhere.generate([tokens]) == [(cold.tokens, 288)]
        assert elsewhere.figures()["hit_tokens/remote"] == 288

    with running(
        model("dense", seed=1, folder=weights), on_disk(tmp_path / "kv") | remote
    ) as engine:
        (reply,) = engine.generate([tokens])
        assert reply.cached == 0 and reply.tokens != cold.tokens


@pytest.mark.parametrize(
    ("kind", "arguments", "token_bytes"),
    [
        ("dense", {"tensor_parallel_size": 2}, 1024),
        ("dense", {"pipeline_parallel_size": 2}, 1024),
        # Both ranks have the same latent rows, which are stored once.
        ("latent", {"tensor_parallel_size": 2}, 2 * 576 * 4),
    ],
    ids=["tensor", "pipeline", "latent"],
)
@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="there is one GPU")
def test_two_ranks_hit(model, kind, arguments, token_bytes):
    with running(model(kind), HOST, **arguments) as engine:
        reply = assert_hits(engine, prompt(14), 128)
        assert engine.figures()["plain_bytes/host"] == 128 * token_bytes
        assert_needs_its_blocks(engine, prompt(14), reply)


@pytest.mark.parametrize("kind", ["sliding", "mamba"])
def test_a_hybrid_hits_at_its_checkpoints(model, kind):
    # The prefill takes several steps, so vLLM frees blocks that leave the window.
    with running(model(kind), HOST, max_num_batched_tokens=96) as engine:
        first = prompt(15, 200)
        assert_needs_its_blocks(engine, first, assert_hits(engine, first, 192))

        # A longer prompt goes on from that checkpoint, and leaves one of its own.
        longer = first + prompt(16, 70)
        (cold,) = engine.generate([longer], salt="cold")
        for cached in (192, 256):
            engine.forget()
            assert engine.generate([longer]) == [(cold.tokens, cached)]

        # vLLM has the first checkpoint, and Memra the second.
        engine.forget()
        engine.generate([first], 1)
        assert engine.generate([longer]) == [(cold.tokens, 256)]


def test_a_replica_behind_vllm_serve_hits_what_another_stored_and_outlives_the_server(
    model, tmp_path_factory
):
    weights, folder = model("dense"), tmp_path_factory.mktemp("s")
    settings = {"server": str(folder / "memra")}
    with ExitStack() as stack:
        command = ["memra-cache", "serve", "--socket", settings["server"], "--host", "32MiB"]
        server = stack.enter_context(subprocess.Popen(command))
        stack.callback(server.kill)
        stack.enter_context(closing(Engine())).begin("serve", weights, settings, folder / "http")
        first = stack.enter_context(running(weights, settings))
        cold = first.generate([prompt(17), prompt(18)])

        transport = httpx.HTTPTransport(uds=str(folder / "http"))
        http = stack.enter_context(httpx.Client(transport=transport, base_url="http://localhost"))
        wait_until_healthy(http)
        assert complete(http, prompt(17)) == cold[0].tokens
        metrics = http.get("/metrics").text
        assert sample(metrics, "vllm:memra_hit_tokens_total", 'tier="host"') == 128
        assert sample(metrics, "vllm:external_prefix_cache_hits_total") == 128

        # The other replica need not wait for a reply to end.
        assert first.stored_while_running(prompt(19)) == (128 * 1024, 128 * 1024)

        server.kill()
        assert complete(http, prompt(18)) == cold[1].tokens
        assert sample(http.get("/metrics").text, "vllm:memra_connected") == 0


def wait_until_healthy(http):
    for _ in range(1200):
        try:
            return http.get("/health").raise_for_status()
        except httpx.HTTPError:
            time.sleep(0.25)
    pytest.fail("`vllm serve` did not start")


def complete(http, tokens):
    options = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    reply = http.post("/v1/completions", json={"prompt": tokens} | options, timeout=120)
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


def sample(metrics, name, label=""):
    (line,) = (
        each for each in metrics.splitlines() if each.startswith(f"{name}{{") and label in each
    )
    return float(line.split()[-1])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (HOST | {"disk_sise": 1}, "no setting `disk_sise`: did you mean `disk_size`"),
        (HOST | {"disk": "/kv"}, "`disk` and `disk_size` go together"),
        ({}, "needs `host`"),
        (HOST | {"server": "/s"}, "`host` cannot go with `server`"),
        ({"host": 1.5}, "`host` takes str or int, not float"),
        ({"host": "64 gigs"}, "`host`: `64 gigs` is not a size"),
        ({"host": "64"}, "`host` is only 64 bytes"),
        ({"host": -1}, "`host` cannot be -1"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(dense, settings, reason):
    with pytest.raises(EngineError, match=f"InvalidError.*{reason}"):
        dense.make_connector(settings)


def test_another_version_of_vllm_is_refused(dense):
    with pytest.raises(EngineError, match="UnavailableError.*0.35, and this is 0.36.0"):
        dense.import_under("0.36.0")


def test_a_block_is_taken_as_memory_has_it_unless_it_is_scattered(dense):
    assert dense.rows_of([0, 2, 1, 3], pieces=2) == [list(range(16)), list(range(16, 32))]
    with pytest.raises(EngineError, match="InvalidError.*scatters each block"):
        dense.rows_of([1, 0, 2, 3], pieces=1)


def test_a_hub_s_model_and_an_adapter_go_by_their_files(dense, tmp_path):
    repository = tmp_path / "models--acme--tiny"
    snapshot = repository / "snapshots/abc"
    for folder in (snapshot, repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    seen = []
    for weights in (b"old", b"new", b"old"):
        (snapshot / "model.safetensors").write_bytes(weights)
        seen.append((dense.fingerprint_of("acme/tiny", tmp_path), dense.adapter_digest(snapshot)))
    assert seen[0] == seen[2] and not set(seen[0]) & set(seen[1])
    with pytest.raises(EngineError, match="InvalidError.*set `fingerprint`"):
        dense.fingerprint_of("s3://acme/tiny", tmp_path)

    before = dense.fingerprint_of(str(snapshot), tmp_path)
    (snapshot / "model.safetensors.index.json").write_text("{}")
    assert dense.fingerprint_of(str(snapshot), tmp_path) != before
    assert dense.fingerprint_of(str(snapshot), tmp_path, time.time() - 60).startswith("unique:")
    for are_shared in (False, True):
        first, again, changed = dense.digests_around_a_change(snapshot, are_shared)
        assert first == again != changed


def write_weights(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_text(weights)
    return folder


def test_a_model_of_media_goes_by_its_encoders_and_by_models_kept_elsewhere(dense, tmp_path):
    root, text = write_weights(tmp_path / "root", "own"), write_weights(tmp_path / "text", "old")
    (root / "encoder").symlink_to(write_weights(tmp_path / "encoder", "old"))
    write_weights(root / "spare", "spare")

    def fingerprint():
        return dense.fingerprint_of(str(root), tmp_path, has_media=True, text_model_id=str(text))

    seen = [fingerprint()]
    for change in (
        lambda: write_weights(text, "new"),
        lambda: write_weights(root / "encoder", "new"),
        lambda: (root / "encoder/config.json").write_text("{}"),
        lambda: (root / "spare").rename(root / "used"),
    ):
        change()
        seen.append(fingerprint())
    assert len(set(seen)) == 5

    write_weights(root / "checkpoint-500", "unused")
    (root / "used/dangling.pth").symlink_to(tmp_path / "gone")
    assert fingerprint() == seen[-1]


@pytest.mark.parametrize("is_link", [False, True])
def test_a_folder_put_in_the_model_s_place_after_the_start_is_not_shared(dense, tmp_path, is_link):
    old, new = (write_weights(tmp_path / name, name) for name in ("old", "new"))
    time.sleep(0.02)
    started = time.time()
    time.sleep(0.02)
    (old / "server.log").touch()
    assert not dense.fingerprint_of(str(old), tmp_path, started).startswith("unique:")
    old.rename(tmp_path / "older")
    old.symlink_to(new) if is_link else new.rename(old)
    assert dense.fingerprint_of(str(old), tmp_path, started).startswith("unique:")


def test_new_weights_and_a_plain_reset_neither_hit_old_state_nor_spoil_it(model, tmp_path):
    old, new, settings = model("dense"), model("dense", seed=1), on_disk(tmp_path)
    with running(old, settings | {"fixed_weights": False}) as engine:
        (before,) = engine.generate([prompt(1)])
        engine.load_weights(new)
        after, _ = engine.generate([prompt(1), prompt(2)])
        assert after.cached == 0 and after.tokens != before.tokens
    with running(old, settings) as engine:
        kept, other = engine.generate([prompt(1), prompt(2)])
        assert (kept, other.cached) == ((before.tokens, 128), 0)
        # This engine runs in its caller's process, so a store at the end might never be made.
        running_bytes, ended_bytes = engine.stored_while_running(prompt(3))
        assert running_bytes == ended_bytes == 128 * 1024


def test_an_adapter_hits_only_its_own_state_even_if_it_is_retrained_in_place(model, tmp_path):
    # LoRA's GPU kernels refuse float32. A cold prefill that splits at the hit rounds as a hit does.
    arguments = {"dtype": "bfloat16", "max_num_batched_tokens": 128}
    with running(model("dense"), HOST, enable_lora=True, max_lora_rank=8, **arguments) as engine:
        replies = [assert_hits(engine, prompt(1), 128)]
        for number in (1, 2):
            engine.use_adapter(tmp_path, number)
            replies.append(assert_hits(engine, prompt(1), 128))
        assert len(set(map(tuple, replies))) == 3


def test_the_next_turn_hits_a_reply_that_was_speculated(model):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with running(model("dense"), HOST, speculative_config=speculation) as engine:
        assert_next_turn_hits(engine, prompt(1, 120), 12, prompt(2, 10))


def test_a_real_model_from_the_hub_gives_transformers_tokens_after_a_restart(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The key is under the red pot. " + "Nothing else happened that day. " * 12
    chat = [{"role": "user", "content": f"{text}Where is the key?"}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    output = reference.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)
    reply = output[0, len(tokens) :].tolist()
    assert "red pot" in tokenizer.decode(reply)

    for cached in (0, 96):
        with running(name, on_disk(tmp_path), kv_cache_memory_bytes=32 << 20) as engine:
            assert engine.generate([tokens], len(reply)) == [(reply, cached)]


def test_packed_state_gives_the_tokens_of_vllm_s_own_hit(model):
    with running(model("dense"), HOST, dtype="bfloat16") as engine:
        _, own = (engine.generate([prompt(1)])[0] for _ in range(2))
        engine.forget()
        assert own.cached == 128 and engine.generate([prompt(1)]) == [own]
        figures = engine.figures()
        assert figures["hit_tokens/host"] == 128
        assert figures["used_bytes/host"] < 0.8 * figures["plain_bytes/host"]


@pytest.mark.parametrize(
    ("kind", "arguments", "reason"),
    [
        ("dense", {"prefix_caching_hash_algo": "xxhash"}, "xxhash, which can collide"),
        ("mamba", {"enable_prefix_caching": False}, "without --enable-prefix-caching"),
    ],
)
def test_an_engine_that_cannot_work_is_refused_at_start_up(model, kind, arguments, reason):
    with closing(Engine()) as engine, pytest.raises(EngineError, match=f"InvalidError.*{reason}"):
        engine.start(model(kind), HOST, **arguments)
