"""Lightning, under both of its names: `lightning.pytorch` and `pytorch_lightning`."""
