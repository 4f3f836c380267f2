dataset: {_target_: pipeline.py:sequences}
loader: {batch_size: 32}
model: {_target_: pipeline.py:transformer}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4}
