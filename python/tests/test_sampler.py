import gc
import math

import numpy as np
import pytest
import torch

from memra_llm import InvalidError, Sampler


def tokens(ticket):
    return [draw.token for draw in ticket.wait()]


def reply(logits, device, steps, **request):
    sampler = Sampler(logits.shape[-1], device, max_history=256)
    sampler.load(0, **request)
    return [tokens(sampler.sample(logits))[0] for _ in range(steps)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_greedy_draws_are_the_largest_logits_of_padded_rows(device, dtype):
    logits = torch.randn(3, 1024, device=device, requires_grad=True).to(dtype)
    sampler = Sampler(1000, device, slots=3)
    for slot in range(3):
        sampler.load(slot, temperature=0)
    assert tokens(sampler.sample(logits[:, :1000])) == logits[:, :1000].argmax(1).tolist()


def test_a_seed_gives_one_reply_on_any_device_and_in_any_batch(device):
    logits, settings = torch.randn(2, 5000), {"top_p": 0.9, "repetition_penalty": 1.2}
    alone = reply(logits[1].numpy(), "cpu", 20, seed=7, **settings)
    assert alone != reply(logits[1].numpy(), "cpu", 20, seed=8, **settings)
    sampler = Sampler(5000, device, slots=4, max_history=256)
    sampler.load(3, seed=1)
    sampler.load(0, seed=7, **settings)
    sampler.arrange([3, 0])
    assert [tokens(sampler.sample(logits.to(device)))[1] for _ in range(20)] == alone


def test_a_request_goes_on_where_it_was_left(device):
    logits, request = torch.randn(500, device=device), {"seed": 3, "frequency_penalty": 0.5}
    whole = reply(logits, device, 10, prompt=[1, 2], **request)
    assert reply(logits, device, 4, prompt=[1, 2], reply=whole[:6], **request) == whole[6:]
    sampler = Sampler(500, device, max_history=256)
    sampler.load(0, prompt=[1, 2], **request)
    sampler.push(0, whole[:5])
    sampler.roll_back(0, 2)
    assert [tokens(sampler.sample(logits, peek=True))[0] for _ in "ab"] == [whole[3]] * 2
    sampler.configure(0, temperature=0)
    assert tokens(sampler.sample(logits)) == [logits.argmax()]


def test_masks_biases_and_bans_rule_tokens_out(device):
    logits = torch.arange(8.0, device=device)
    assert reply(logits, device, 1, temperature=0, bias={7: -math.inf}) == [6]
    assert reply(logits, device, 3, temperature=0, stop_tokens=[7], min_tokens=2) == [6, 6, 7]
    assert reply(logits, device, 3, temperature=0, banned_sequences=[[7, 7]]) == [7, 6, 7]
    sampler = Sampler(8, device)
    sampler.load(0, temperature=0)
    masks = torch.tensor([[0b1010]], dtype=torch.int32, device=device)
    assert tokens(sampler.sample(logits[None], masks=masks)) == [3]


def test_log_probabilities_are_pytorch_s(device):
    logits, sampler = torch.randn(300, device=device), Sampler(300, device)
    sampler.load(0, logprobs={"raw": 3})
    (draw,) = sampler.sample(logits).wait()
    expected = logits.log_softmax(0)
    assert draw.logprob == pytest.approx(expected[draw.token].item(), abs=1e-4)
    assert [token for token, _ in draw.top_logprobs] == expected.topk(3).indices.tolist()


def test_drafts_are_accepted_up_to_the_first_that_differs(device):
    sampler = Sampler(4, device, max_drafts=2)
    sampler.load(0, temperature=0)
    drafts = torch.tensor([[0, 3]], dtype=torch.int32, device=device)
    (draw,) = sampler.sample(torch.eye(4, device=device)[:3], drafts=drafts).wait()
    assert (draw.accepted, draw.token) == ([0], 1)


def test_queued_tokens_are_shared_with_no_copy_and_outlive_the_sampler(device):
    sampler, logits = Sampler(4, device), torch.eye(4, device=device)
    sampler.load(0, temperature=0)
    shared = torch.from_dlpack(sampler.tokens)
    for token in (2, 3):
        sampler.queue(logits[token])
        assert shared.tolist() == tokens(sampler.read()) == [token]
    del sampler
    gc.collect()
    assert shared.tolist() == [3] and shared.dtype == torch.int32


def test_both_kinds_of_capsule_can_be_taken_or_dropped():
    sampler = Sampler(4, "cpu")
    sampler.load(0, temperature=0)
    sampler.queue(np.eye(4, dtype=np.float32)[2])
    for version in (None, (1, 0)):
        sampler.tokens.__dlpack__(max_version=version)
        assert torch.from_dlpack(sampler.tokens.__dlpack__(max_version=version)).tolist() == [2]
    assert np.from_dlpack(sampler.tokens).tolist() == [2]


def test_a_bad_row_fails_alone(device):
    sampler = Sampler(2, device, slots=2)
    sampler.load(0)
    sampler.load(1, temperature=0)
    bad, good = sampler.sample(torch.tensor([[math.nan, 0], [0, 1]], device=device)).wait()
    assert good.token == 1
    with pytest.raises(InvalidError, match="NaN"):
        _ = bad.token


def test_bad_settings_and_shapes_are_refused_by_name():
    sampler = Sampler(4, "cpu")
    with pytest.raises(InvalidError, match="temprature"):
        sampler.load(0, temprature=1)
    with pytest.raises(InvalidError, match="top-p"):
        sampler.load(0, top_p=2)
    with pytest.raises(InvalidError, match="5"):
        sampler.sample(torch.zeros(1, 5))
    with pytest.raises(InvalidError, match="CPU"):
        Sampler(4, "cpu", stream=0)
