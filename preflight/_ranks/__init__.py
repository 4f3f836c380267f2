"""Several ranks: dividing the scan among them, comparing their loaders, and agreeing on one report."""
