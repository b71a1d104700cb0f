"""The models, in plain PyTorch. They know nothing of the store, tokenizers, Ray or DeepSpeed."""
