"""Evidence about the data: the scan, its readers and the probes."""
