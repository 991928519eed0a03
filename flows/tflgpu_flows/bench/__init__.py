"""What `tflgpu bench` does: it times models beside their peers, and stores nothing. Private."""

__all__: list[str] = []
