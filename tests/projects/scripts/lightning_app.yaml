batch_size: 16
trainer:
  _target_: lightning.Trainer
  max_epochs: 50
  accelerator: gpu
  precision: bf16-mixed
