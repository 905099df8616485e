"""From files to tokens: reading, layouts, ChatML, the token cache and the validation split."""
