"""Users' text as it is shown."""


def printable(text: str) -> str:
    """With control codes and lone surrogates written as escapes, so that none takes effect."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
