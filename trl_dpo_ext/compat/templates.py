"""Renders plain chats without the conversions that `apply_chat_template` makes on every call."""

from collections.abc import Callable
from typing import Any

from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

Renderer = Callable[[list[dict[str, str]], bool], str]


def plain_renderer(tokenizer: Any) -> Renderer | None:
    """For chats of `role` and `content` strings, without tools. None if the tokenizer renders in a way of its own."""
    stock = getattr(type(tokenizer), "apply_chat_template", None) is TokenizersBackend.apply_chat_template
    if not (stock and tokenizer.chat_template):
        return None
    template, names = _compile_jinja_template(tokenizer.get_chat_template()), tokenizer.special_tokens_map
    return lambda chat, as_prompt: template.render(
        messages=chat, tools=None, documents=None, add_generation_prompt=as_prompt, **names
    )
