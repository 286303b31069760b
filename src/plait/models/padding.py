"""A classifier's pad token. Stock transformers scores the last token that isn't it, and takes no batch without one."""

from typing import Any


def set_pad_token(config: Any, tokenizer: Any) -> None:
    """Give both the same one, on the right, so that a row scores alike alone and in a batch."""
    text = config.get_text_config()
    if (pad := _choose(getattr(text, "pad_token_id", None), tokenizer)) is not None:
        text.pad_token_id = tokenizer.pad_token_id = pad
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _choose(configured: int | None, tokenizer: Any) -> int | None:
    """The config's stays, since an adapter is loaded with its base's config. Any other is to end no row."""
    added = tokenizer.added_tokens_decoder  # making another token the padding would change how text is split
    if configured in added:
        return configured
    taken = (tokenizer.eos_token_id, tokenizer.unk_token_id)
    spare = [number for number, token in added.items() if token.special and number not in taken]
    spare.sort(key=lambda number: "pad" not in added[number].content.lower())
    end = _end_of_chats(tokenizer)
    free = (number for number in (tokenizer.pad_token_id, *spare) if number not in (None, end))
    chosen: int | None = next(free, tokenizer.eos_token_id)
    return chosen


def _end_of_chats(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    try:
        end: int | None = tokenizer.apply_chat_template(chat, return_dict=False)[-1]
    except Exception:  # it has no template, or one that needs more than this chat has
        end = tokenizer.eos_token_id
    return end
