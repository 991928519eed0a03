"""The IR, its builder, invariants, evaluator and printer. Private."""

__all__: list[str] = []
