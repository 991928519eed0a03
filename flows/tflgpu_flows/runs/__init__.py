"""A run over a zoo: its options, its flow and its outcome."""
