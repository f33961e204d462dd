"""Refuses the models and options for which a resumed prompt could differ from a cold one."""

from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from ..errors import InvalidError

#: The values of `config.model_type` that the tests show to resume correctly. Others can be wrong
#: with no error: some versions of Jamba read old recurrent state only in one-token steps.
TESTED_MODELS = frozenset(
    {"gemma2", "gemma3", "gemma3_text", "llama", "mistral", "qwen2", "qwen3", "qwen3_5_text"}
)

# With these, a token's keys do not depend on how long the sequence is.
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}
_MODES = {
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
}
# The arguments of `generate`, beside its config, that leave the model's state alone.
_HOOKS = {
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
}


def check_model(model: PreTrainedModel) -> None:
    """Refuses a model whose state does not follow from its weights and the tokens so far alone."""
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise InvalidError(f"a {type(model).__name__} is not a transformers model that generates")
    if model.config.model_type not in TESTED_MODELS:
        raise InvalidError(
            f"`{model.config.model_type}` models are not known to resume correctly from a cache. "
            f"Those that are: {', '.join(sorted(TESTED_MODELS))}"
        )
    config = model.config.get_text_config(decoder=True)
    rope = config.rope_parameters
    for parameters in [rope] if "rope_type" in rope else rope.values():
        if parameters["rope_type"] not in _FIXED_ROPE_TYPES:
            raise InvalidError(f"`{parameters['rope_type']}` RoPE changes with a sequence's length")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise InvalidError("with bidirectional attention, a prefix's state depends on what follows")
    if getattr(model, "peft_config", None):
        raise InvalidError(
            "adapters can be switched without changing the weights: merge them first"
        )
    if model.training:
        raise InvalidError("the model is in training mode: call its `eval` first")
    if torch.is_autocast_enabled(model.device.type):
        raise InvalidError("autocast changes the model's state: load it in that dtype instead")


def check_prompt(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
    """Refuses anything but one prompt with no padding."""
    if input_ids.ndim != 2 or input_ids.shape[0] != 1 or input_ids.shape[1] == 0:
        raise InvalidError(f"give one prompt, shaped [1, tokens], not {list(input_ids.shape)}")
    if attention_mask is not None and not (
        attention_mask.shape == input_ids.shape and attention_mask.all()
    ):
        raise InvalidError("the attention mask must be all ones, in the prompt's shape")


def resolve_options(model: PreTrainedModel, options: dict[str, Any]) -> GenerationConfig:
    """The config that `generate` will use with these keyword arguments, unless it is refused."""
    options = {name: value for name, value in options.items() if name not in _HOOKS}
    config, inputs = model._prepare_generation_config(
        options.pop("generation_config", None), **options
    )
    # Gemma 3's tokenizer marks the tokens of images, even where there are none.
    refused = [
        name
        for name, value in inputs.items()
        if value is not None and (name != "token_type_ids" or value.any())
    ]
    refused += [name for name in ("cache_implementation", "token_healing") if getattr(config, name)]
    if not config.use_cache:
        refused.append("use_cache=False")
    if config.get_generation_mode() not in _MODES:
        refused.append(config.get_generation_mode().value)
    if refused:
        raise InvalidError(f"a prefix cache cannot be used with {', '.join(refused)}")
    return config
