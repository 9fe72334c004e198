"""Users' text on a terminal."""

from trainer.utils.credentials import masked_text


def printable(text: str) -> str:
    """The text with control characters spelled out, so that none acts on the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def for_terminal(message: str) -> str:
    """A message of any number of lines, printable and with its credentials masked."""
    return "\n".join(map(printable, masked_text(message).split("\n")))


def show(*lines: str) -> None:
    """A command's output, where it is not JSON."""
    print(for_terminal("\n".join(lines)), flush=True)
