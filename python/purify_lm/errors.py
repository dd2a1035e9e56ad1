"""The errors that are the caller's to mend. Any other `ValueError` is a fault in the program."""

NO_DISTRIBUTION = (
    "there is no distribution for the next token: a model gave NaN or +inf logits (float16 can overflow: "
    "try float32 or bfloat16), or every token was ruled out"
)


class InputError(ValueError):
    """An option, a text, a file or a model that cannot be used. The message names the cause."""


def check_unicode(name: str, text: str) -> str:
    """JSON and Python allow half a character, on which a tokenizer fails."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start + 1}") from None
    return text
