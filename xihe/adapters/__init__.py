"""Parameter-efficient fine-tuning, written by hand: one file a method."""
