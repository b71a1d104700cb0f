"""The one trainer, which serves pretraining and fine-tuning of every family."""
