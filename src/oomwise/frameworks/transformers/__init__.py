"""Hugging Face transformers, on whose `Trainer` those of TRL and sentence-transformers are built."""
