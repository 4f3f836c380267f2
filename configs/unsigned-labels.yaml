# Three labels are uint16 among int16.
dataset: {_target_: pipeline.py:UnsignedLabels}
loader: {batch_size: 32, num_workers: 2}
