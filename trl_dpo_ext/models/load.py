"""The one way to load a model or an adapter by name, and to see that it can be scored."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import Module
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, has_file, is_peft_available
from trl.trainer.reward_trainer import suppress_seqcls_warning
from trl.trainer.utils import create_model_from_path

from ..compat.hub import optional_file
from ..compat.patch import attributes
from ..compat.quantized import keep_gradients_flowing
from ..compat.wrappers import language_model
from ..types import Model, Options
from .adapters import adapter_configs, refuse_unknown_method
from .families import refuse_encoder_decoder
from .limits import vocabulary_size
from .new_layers import unsaved_layers
from .residuals import MOVED, has_unrepeatable_start, move_again
from .rewards import is_reward_model, require_one_output

_NOWHERE = "{} is no folder here, and the Hub did not give it: {}"


def is_adapter(name: str | Path) -> bool:
    if not Path(name).exists() and (isinstance(name, Path) or name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"The model folder {name} does not exist. Check the path.")
    try:
        return find_adapter_config_file(str(name)) is not None
    except OSError as error:
        raise OSError(_NOWHERE.format(name, error)) from None


def base_of(adapter: str | Path) -> str:
    from peft import PeftConfig

    return PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path or ""


def _saved_vocabulary(adapter: str, base: PreTrainedModel) -> int | None:
    """PEFT saves the embeddings with an adapter if tokens were added."""
    file = optional_file(adapter, "adapter_model.safetensors")
    if file is None:
        return None
    table = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    with safe_open(file, "pt") as weights:
        endings = tuple(f"{table}{inner}.weight" for inner in ("", ".base_layer", ".token_adapter.base_layer"))
        names = [name for name in list(weights.keys()) if name.endswith(endings)]
        return weights.get_slice(names[0]).get_shape()[0] if names else None


def _classifier_under(adapter: str | Path, config: object, base: str, options: Options) -> PreTrainedModel:
    """The adapter holds the head. Its tokenizer has the padding token of training, which decides the token read."""
    options = options | {"num_labels": 1, "output_loading_info": True}
    with suppress_seqcls_warning():
        model, loading = create_model_from_path(base, AutoModelForSequenceClassification, **options)
    if lost := unsaved_layers(loading["missing_keys"], config):
        raise ValueError(
            f"The layers {lost} are neither in {base} nor in the adapter {adapter}, so its rewards would be random. "
            "Train it again with this package's `RewardTrainer`, which saves them."
        )
    tokenizer = load_tokenizer(adapter, model)
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    model.config.get_text_config().pad_token_id = padding
    return model


def _whole_model(name: str | Path, options: Options) -> PreTrainedModel:
    folder = Path(name)
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    if checkpoints and not (folder / "config.json").exists() and "subfolder" not in options:
        raise FileNotFoundError(f"{name} holds only checkpoints. Give {checkpoints[-1]}, or call `save_model()`.")
    try:
        return create_model_from_path(str(name), **options)
    except OSError as error:
        if folder.exists():
            raise
        raise OSError(_NOWHERE.format(name, error)) from None


def load_model(name: str | Path, *, trainable: bool = False, base: str | None = None, **options: Any) -> Model:
    """A Hub id or a folder. An adapter comes on its own base, or on `base`. `options` go to `from_pretrained`."""
    if not is_adapter(name):
        return _whole_model(name, options)
    if not is_peft_available():
        raise ImportError(f"{name} is an adapter, which needs PEFT. Run `pip install peft`.")
    from peft import PeftConfig, PeftModel

    base = base or base_of(name)
    if not base:
        raise ValueError(f"The adapter in {name} does not name its base model. Load both, and pass the `PeftModel`.")
    config = PeftConfig.from_pretrained(str(name))
    try:
        model = (
            _classifier_under(name, config, base, options)
            if config.task_type == "SEQ_CLS"
            else create_model_from_path(base, **options)
        )
    except OSError as error:
        raise OSError(
            f"The base of the adapter in {name}, {base}, cannot be loaded. If it has moved, correct "
            f"`base_model_name_or_path` in adapter_config.json. ({error})"
        ) from None
    if (size := _saved_vocabulary(str(name), model)) not in (None, vocabulary_size(model)):
        model.resize_token_embeddings(size, mean_resizing=False)
    moved = optional_file(name, MOVED) if has_unrepeatable_start(config) else None
    if moved is None:
        return PeftModel.from_pretrained(model, str(name), is_trainable=trainable)
    with attributes(config, init_lora_weights=True):
        model = PeftModel.from_pretrained(model, str(name), is_trainable=trainable, config=config)
    move_again(model, load_file(moved))
    return model


def load_on(device: torch.device | None, name: str | Path, **options: Any) -> Model:
    model = load_model(name, **options)
    return model if getattr(model, "is_loaded_in_8bit", False) else model.to(device)  # That one is placed as it loads.


def tokenizer_home(name: str | Path | Module, model: Model) -> str:
    """An adapter's folder may have a tokenizer of its own, with added tokens or another chat template."""
    if isinstance(name, str | Path) and has_file(str(name), "tokenizer_config.json"):
        return str(name)
    if not model.config.name_or_path:
        raise ValueError("The model was built from a config, so its tokenizer is unknown. Pass `processing_class`.")
    return model.config.name_or_path


def load_tokenizer(name: str | Path | Module, model: Model) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(tokenizer_home(name, model))


def prepare_model(model: Module) -> None:
    """Refuses a model whose scores would be wrong."""
    base = language_model(model)
    for adapter in adapter_configs(model).values():
        refuse_unknown_method(adapter)
    keep_gradients_flowing(model)
    if is_reward_model(model):
        require_one_output(model)
        return
    refuse_encoder_decoder(base.config)
    head = base.get_output_embeddings()
    # The head's weight is read directly. A whole trained copy of the head has one, and other adapters do not.
    if type(head).__module__.startswith("peft.") and type(head).__name__ != "ModulesToSaveWrapper":
        raise ValueError(
            f"An adapter on the output layer ({type(head).__name__}) is not supported, since scores come from that "
            "layer's own weight. Take `lm_head` out of `target_modules`; with tied embeddings, leave out "
            "`trainable_token_indices` too. To train these layers, name them in `modules_to_save`."
        )
    if not isinstance(getattr(head, "weight", None), torch.Tensor):
        raise ValueError(f"{type(base).__name__} has no output layer for tokens. Use a causal language model.")
