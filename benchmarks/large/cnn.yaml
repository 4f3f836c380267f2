dataset: {_target_: pipeline.py:images}
loader: {batch_size: 64}
model: {_target_: pipeline.py:cnn}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4}
