"""What Lightning and the Transformers Trainer do around a step. Neither is imported unless the user has."""
