"""The losses beyond next-token prediction: DPO and distillation."""
