import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from memra_llm import InvalidError
from memra_llm.transformers import TESTED_MODELS, PrefixCache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VECTORS = Path(__file__).parents[3] / "shared/vectors/smollm2-greedy.jsonl"
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "eos_token_id": None,
    # With the usual small weights, the logits would barely depend on the state.
    "initializer_range": 0.3,
}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXTRAS = {
    "gemma2": SLIDING,
    "gemma3_text": SLIDING,
    "mistral": {"sliding_window": 24},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}
KINDS = ["llama", "gemma3_text", "qwen3_5_text"]
GREEDY = {"max_new_tokens": 6, "do_sample": False}
WITH_LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}


def tiny(kind, device="cpu", **changes):
    settings = SIZES | EXTRAS.get(kind, {}) | changes
    if kind == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
        settings = {"text_config": SIZES | SLIDING, "vision_config": vision}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    return model.to(device).eval()


def ids(count, device="cpu"):
    return torch.randint(3, 128, (1, count), device=device)


def on_disk(model, folder):
    return PrefixCache(model, host="32MiB", disk=folder, disk_size="256MiB")


def reused(cache, model, prompt, **options):
    """Holds a reply and its logits to a cold run's. Returns how many tokens were reused, and it."""
    ours = cache.generate(prompt, **WITH_LOGITS, **options)
    cold = model.generate(prompt, **WITH_LOGITS)
    assert torch.equal(ours.sequences, cold.sequences)
    torch.testing.assert_close(ours.logits, cold.logits, atol=2e-4, rtol=0)
    return cache.reused_tokens, ours.sequences


@pytest.mark.parametrize("kind", sorted(TESTED_MODELS))
def test_a_conversation_resumes_with_cold_logits_after_a_restart(kind, device, tmp_path):
    model, prompt = tiny(kind, device), ids(70, device)
    with on_disk(model, tmp_path) as cache:
        assert reused(cache, model, prompt)[0] == 0
        again, conversation = reused(cache, model, prompt)
        assert again >= 64
    with on_disk(model, tmp_path) as cache:
        count, _ = reused(cache, model, torch.cat([conversation, ids(20, device)], 1))
        assert count == (75 if cache.cache.layout.needs_checkpoint else 64)
        assert cache.cache.stats()["disk"]["hit_tokens"] == count


@pytest.mark.parametrize("kind", KINDS)
def test_the_comparison_fails_if_restored_state_is_zeroed(kind, monkeypatch):
    model, prompt = tiny(kind), ids(70)
    cache = PrefixCache(model, host="32MiB")
    reused(cache, model, prompt)
    restore = cache._restore

    def zeroing(lease):
        past = restore(lease)
        first = past.layers[0]
        (first.recurrent_states[0] if kind == "qwen3_5_text" else first.values).zero_()
        return past

    monkeypatch.setattr(cache, "_restore", zeroing)
    with pytest.raises(AssertionError):
        reused(cache, model, prompt)


@pytest.mark.parametrize("kind", KINDS)
def test_short_prompts_and_those_that_end_with_a_page_resume(kind):
    model = tiny(kind)
    cache = PrefixCache(model, host="32MiB")
    for length in (1, 2, 16, 23, 24, 25, 32):
        prompt = ids(length)
        reused(cache, model, prompt)
        expected = length - 1 if kind != "llama" else min(length - 1, (length + 5) // 16 * 16)
        assert reused(cache, model, prompt)[0] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_system_prompt_is_shared_within_a_tenant(kind):
    model, system = tiny(kind), ids(48)
    cache = PrefixCache(model, host="32MiB")
    prompts = [torch.cat([system, ids(20)], 1) for _ in range(3)]
    assert [reused(cache, model, prompt)[0] for prompt in prompts][2] == 48
    assert reused(cache, model, prompts[0], tenant="other")[0] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_packed_bfloat16_state_is_the_same_from_the_disk_as_from_the_host(kind, device, tmp_path):
    model, prompt = tiny(kind, device).bfloat16(), ids(70, device)
    with on_disk(model, tmp_path) as cache:
        cache.generate(prompt, **GREEDY)
        from_host = cache.generate(prompt, **WITH_LOGITS)
    with on_disk(model, tmp_path) as cache:
        from_disk = cache.generate(prompt, token_type_ids=torch.zeros_like(prompt), **WITH_LOGITS)
        assert cache.cache.stats()["disk"]["hit_tokens"] >= 64
    torch.testing.assert_close(from_disk.logits, from_host.logits, atol=0, rtol=0)


def test_a_turn_that_drops_a_suffix_hits_the_checkpoint_before_it():
    model, prompt = tiny("qwen3_5_text"), ids(50)
    cache = PrefixCache(model, host="32MiB")
    reused(cache, model, prompt, dropped_suffix=3, prefill_chunk_size=16)
    assert reused(cache, model, torch.cat([prompt[:, :47], ids(9)], 1))[0] == 47


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]
)
def test_beams_and_samples_start_from_the_hit(kind, options):
    model, prompt = tiny(kind), ids(40)
    cache, replies = PrefixCache(model, host="32MiB"), []
    for generator in (model, cache, cache):
        torch.manual_seed(1)
        replies.append(generator.generate(prompt, max_new_tokens=5, **options).tolist())
    assert replies[0] == replies[1] == replies[2]
    assert cache.reused_tokens >= 32


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_store_is_recomputed_and_mended(kind, tmp_path, damage):
    model, prompt = tiny(kind), ids(200)
    with on_disk(model, tmp_path) as cache:
        reused(cache, model, prompt)
    damage(tmp_path)
    with on_disk(model, tmp_path) as cache:
        assert reused(cache, model, prompt)[0] < 192
        assert reused(cache, model, prompt)[0] >= 192


def test_two_checkpoints_under_one_path_do_not_share(tmp_path):
    prompt, counts, first = ids(40), [], tiny("llama")
    for checkpoint in (first, tiny("llama"), first):
        checkpoint.save_pretrained(tmp_path / "model")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        with on_disk(model, tmp_path / "kv") as cache:
            counts.append(reused(cache, model, prompt)[0])
    assert counts == [0, 0, 32]


def test_weights_that_change_under_the_cache_are_refused():
    model = tiny("llama")
    cache = PrefixCache(model, host="32MiB")
    model.load_state_dict(tiny("llama").state_dict())
    with pytest.raises(InvalidError, match="weights have changed"):
        cache.generate(ids(4))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("jamba"), "`jamba` models"),
        (lambda: tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "RoPE"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (lambda: tiny("llama").train(), "training"),
        (lambda: tiny("llama").model, "generates"),
    ],
)
def test_models_that_may_not_resume_correctly_are_refused(make, words):
    with pytest.raises(InvalidError, match=words):
        PrefixCache(make(), host="32MiB")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input_ids": torch.ones(2, 4, dtype=torch.long)}, "one prompt"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1]])}, "mask"),
        ({"pixel_values": torch.zeros(1)}, "pixel_values"),
        ({"position_ids": torch.arange(4)[None]}, "position_ids"),
        ({"token_type_ids": torch.tensor([[0, 1, 1, 0]])}, "token_type_ids"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"prompt_lookup_num_tokens": 3}, "assisted"),
    ],
)
def test_inputs_that_the_tokens_do_not_describe_are_refused(arguments, words):
    cache = PrefixCache(tiny("llama"), host="32MiB")
    with pytest.raises(InvalidError, match=words):
        cache.generate(**{"input_ids": ids(4)} | arguments)


def smollm2_cases(model):
    """Prompts with their greedy replies: recorded ones if they are there, and else cold runs."""
    if VECTORS.exists():
        cases = map(json.loads, VECTORS.read_text().splitlines())
        return [(case["prompt_ids"], case["output_ids"]) for case in cases]
    tokenizer, cases = AutoTokenizer.from_pretrained(SMOLLM2), []
    for question in ("Name a large river.", "What is two plus two?"):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        cases.append((prompt, output[0, len(prompt) :].tolist()))
    return cases


# It never closes the cache, and leaves that to the interpreter's exit.
FIRST_PROCESS = """
import json, sys, torch, transformers
from memra_llm.transformers import PrefixCache
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
cache = PrefixCache(model, host="32MiB", disk=sys.argv[2], disk_size="256MiB")
for prompt in json.loads(sys.argv[3]):
    cache.generate(torch.tensor([prompt]), max_new_tokens=1)
"""


def test_smollm2_gives_its_greedy_replies_from_another_process_s_state(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    cases = smollm2_cases(model)
    prompts = json.dumps([prompt for prompt, _ in cases])
    subprocess.run([sys.executable, "-c", FIRST_PROCESS, SMOLLM2, tmp_path, prompts], check=True)
    with on_disk(model, tmp_path) as cache:
        for prompt, reply in cases:
            output = cache.generate(
                torch.tensor([prompt]), max_new_tokens=len(reply), do_sample=False
            )
            assert output[0].tolist() == prompt + reply
            assert cache.reused_tokens >= (len(prompt) - 1) // 16 * 16 > 0
