"""Text that comes from files, on its way to a person."""


def plain(text: str) -> str:
    """Spells out whatever a terminal would obey or XML would refuse."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
