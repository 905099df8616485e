"""From a person's documents to chunks of clean text. `corpus.read_chunks` is the way in."""
