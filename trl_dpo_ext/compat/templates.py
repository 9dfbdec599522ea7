"""Renders plain chats without the conversions that `apply_chat_template` makes on every call."""

from collections.abc import Callable

from transformers import ProcessorMixin, TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

from ..types import Options, Processor

Renderer = Callable[[list[dict[str, str]], bool], str]


def is_stock(processor: object) -> bool:
    """Whether it is a tokenizer that encodes as transformers' fast one does."""
    steps = ("apply_chat_template", "__call__", "_encode_plus")
    return all(getattr(type(processor), name, None) is getattr(TokenizersBackend, name) for name in steps)


def sanitizes(tokenizer: Processor, options: Options) -> bool:
    """Whether special tokens in a chat's text are escaped, which older releases of transformers never do."""
    return options.get("sanitize_control_tokens", getattr(tokenizer, "sanitize_control_tokens", False))


def plain_renderer(tokenizer: Processor) -> Renderer | None:
    """For chats of `role` and `content` strings, without tools. None if the tokenizer renders in a way of its own."""
    stock = getattr(type(tokenizer), "apply_chat_template", None) is TokenizersBackend.apply_chat_template
    if isinstance(tokenizer, ProcessorMixin) or not (stock and tokenizer.chat_template):
        return None
    template, names = _compile_jinja_template(tokenizer.get_chat_template()), tokenizer.special_tokens_map
    return lambda chat, as_prompt: template.render(
        messages=chat, tools=None, documents=None, add_generation_prompt=as_prompt, **names
    )
