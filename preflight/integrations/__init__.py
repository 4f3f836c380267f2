"""Callbacks for training frameworks. Each needs its framework to be installed."""
