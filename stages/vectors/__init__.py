"""Static word vectors: training, files, scores, and vectors for unknown words. No torch."""
