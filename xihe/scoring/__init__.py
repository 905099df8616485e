"""Is an answer right? Small functions of an answer and its reference, for evaluation and for rewards."""
