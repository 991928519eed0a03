"""What the stock GPU delegate of 2021 accepts, fails on and gets wrong. Private."""

__all__: list[str] = []
