# Three labels are float64 among int64.
dataset: {_target_: pipeline.py:FloatLabels}
loader: {batch_size: 32, num_workers: 2}
model: {_target_: pipeline.py:Classifier}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
inputs: [image]
targets: [label]
