# uint8 OpenCV images go into a float32 TorchScript model.
dataset: {_target_: pipeline.py:RawBytes}
loader: {batch_size: 32, num_workers: 2}
model: {_target_: pipeline.py:scripted_classifier}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
inputs: [image]
targets: [label]
