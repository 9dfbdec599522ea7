"""Undoes what TRL, transformers and accelerate attach to a model, so that it copies and pickles as before."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module

from .attention import SETTING
from .wrappers import language_model

_ADDED_BY_ACCELERATE = ("forward", "_original_forward", "_is_accelerate_prepared")
_ADDED_BY_CHECKPOINTING = ("gradient_checkpointing", "_gradient_checkpointing_func")


@contextmanager
def keeping_trainable_weights(model: Module) -> Iterator[None]:
    """Loading an adapter puts new fp32 weights in place of half-precision ones, unknown to the optimizer."""
    named = model.named_parameters(remove_duplicate=False)
    before = {name: weight for name, weight in named if weight.requires_grad and weight.element_size() == 2}
    dtypes = {name: weight.dtype for name, weight in before.items()}
    yield
    for name, weight in before.items():
        if (loaded := model.get_parameter(name)).dtype != dtypes[name]:
            weight.data = loaded.data.to(dtypes[name])
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, weight.requires_grad_())


@contextmanager
def left_as_found(model: Module) -> Iterator[None]:
    """Holds after an interruption too."""
    base = language_model(model)
    embeddings, config = base.get_input_embeddings(), base.config
    hooks = set(embeddings._forward_hooks)
    grad_hooks = list(vars(base).get("_require_grads_hooks", []))
    watched: list[tuple[object, str]] = [(model, name) for name in _ADDED_BY_ACCELERATE]
    watched += [(module, name) for module in model.modules() for name in _ADDED_BY_CHECKPOINTING]
    watched += [
        (base, "_require_grads_hooks"),
        (base, "_require_grads_hook"),
        (config, SETTING),
    ]
    before = [(owner, name, {name: vars(owner)[name]} if name in vars(owner) else {}) for owner, name in watched]
    try:
        yield
    finally:
        for handle in vars(base).get("_require_grads_hooks", []):
            if handle not in grad_hooks:
                handle.remove()
        for key, hook in list(embeddings._forward_hooks.items()):
            if key not in hooks and "neftune" in getattr(hook, "__name__", ""):
                del embeddings._forward_hooks[key]
        for owner, name, value in before:
            vars(owner).pop(name, None)
            vars(owner).update(value)
