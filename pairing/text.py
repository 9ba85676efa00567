"""Keeps a user's text from acting on the terminal or the file that shows it."""


def printable(line: str) -> str:
    """With control characters, line breaks among them, written as escapes."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line.expandtabs())
