"""Text from users' files, made safe to print."""


def printable(text: object) -> str:
    """Control characters are spelt out, so that a file cannot move the cursor or change the colours."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in str(text))
