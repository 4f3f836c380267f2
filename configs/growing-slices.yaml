# __getitem__ slices up to the index, so every sample has another length.
dataset: {_target_: pipeline.py:GrowingSlices}
loader: {batch_size: 32, num_workers: 2}
