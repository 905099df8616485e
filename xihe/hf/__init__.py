"""Other people's models, through transformers and peft. Nothing here is imported by the native stages."""
