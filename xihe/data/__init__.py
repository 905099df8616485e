"""From files to tokens: readers, layouts, the tokenizer and ChatML, the token cache, the split and batches."""
