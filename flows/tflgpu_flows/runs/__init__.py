"""A run over a zoo: its options, its flow and its outcome. Private."""

__all__: list[str] = []
