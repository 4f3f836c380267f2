# Three masks are 32x33 among 32x32.
dataset: {_target_: pipeline.py:WideMasks}
loader: {batch_size: 4, num_workers: 2}
