# Nothing is wrong here.
dataset: {_target_: pipeline.py:Shapes}
val_dataset: {_target_: pipeline.py:Shapes, count: 300, first: 3000}
loader: {batch_size: 32, num_workers: 2}
model: {_target_: pipeline.py:Classifier}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
inputs: [image]
targets: [label]
