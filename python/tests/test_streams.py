"""What only a GPU can show. The tests hold a stream up, so that work out of order is seen."""

import threading
import time

import pytest
import torch

from memra_llm import Cache, InvalidError, Layout, Sampler, State, WaitTimeoutError

pytestmark = pytest.mark.gpu
PROMPT = list(range(65))


def stall():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(1 << 30)


@pytest.fixture
def cache():
    layout = Layout.dense("cuda", torch.float32, layers=1, kv_heads=2, head_dim=64)
    with Cache(layout, host="64MiB") as cache:
        # Loading a kernel waits for the device, so each is used once before any stall.
        scope, state = cache.load_model("warm"), State(layout, filled(0))
        cache.store(scope, PROMPT, state).wait()
        cache.lookup(scope, PROMPT).restore(state).wait()
        yield cache


def filled(value):
    return [torch.empty(64, 2, 64, device="cuda").fill_(value) for _ in "kv"]


def restored_values(cache, scope):
    into = filled(0)
    with cache.lookup(scope, PROMPT) as lease:
        assert lease.restore(State(cache.layout, into)).wait().tokens == 64
    return torch.cat(into).unique().tolist()


@pytest.mark.parametrize("given", [None, lambda side: side, lambda side: side.cuda_stream])
def test_a_store_runs_behind_the_work_on_the_caller_s_stream(cache, given):
    scope, kv, side = cache.load_model("model"), filled(1), torch.cuda.Stream()
    state = State(cache.layout, kv)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        for tensor in kv:
            tensor.fill_(2)
        if given is None:
            ticket = cache.store(scope, PROMPT, state)
    if given is not None:
        ticket = cache.store(scope, PROMPT, state, stream=given(side))
    assert not ticket.done()
    with pytest.raises(WaitTimeoutError):
        ticket.wait(timeout=0.001)
    ticket.wait()
    assert restored_values(cache, scope) == [2]


def test_tensors_are_not_reused_under_a_store_and_the_wait_frees_the_gil(cache):
    scope, side = cache.load_model("model"), torch.cuda.Stream()
    states = [State(cache.layout, filled(1))]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        ticket = cache.store(scope, PROMPT, states[0])
    dropper, turns, others = threading.Thread(target=states.clear), 0, []
    dropper.start()
    while dropper.is_alive():
        # PyTorch would hand out the same memory here, if it had been freed.
        others += filled(9) if turns < 4 else []
        time.sleep(0.005)
        turns += 1
    ticket.wait()
    assert turns > 10
    assert restored_values(cache, scope) == [1]


def test_a_draw_neither_waits_nor_loses_its_logits():
    side = torch.cuda.Stream()
    sampler = Sampler(4096, "cuda", stream=side)
    sampler.load(0, temperature=0)
    logits = torch.arange(4096.0, device="cuda")
    other = -logits
    torch.cuda.synchronize()
    sampler.sample(other).wait()
    with torch.cuda.stream(side):
        stall()
    ticket = sampler.sample(logits)
    assert not ticket.done()
    del logits
    # PyTorch would put this copy in the logits' memory, if that had been freed.
    other = other.clone()
    assert ticket.wait()[0].token == 4095


def test_a_graph_replays_draws():
    side, logits = torch.cuda.Stream(), torch.randn(1000, device="cuda")
    sampler, plain = Sampler(1000, "cuda", stream=side), Sampler(1000, "cpu")
    sampler.load(0, seed=5)
    plain.load(0, seed=5)
    tokens, graph = torch.from_dlpack(sampler.tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        sampler.queue(logits)
    with torch.cuda.stream(side):
        for _ in range(5):
            graph.replay()
            assert tokens.item() == plain.sample(logits.cpu()).wait()[0].token


def test_a_tensor_on_another_device_is_refused(cache):
    with pytest.raises(InvalidError, match="cannot be used"):
        State(cache.layout, [tensor.cpu() for tensor in filled(0)])
