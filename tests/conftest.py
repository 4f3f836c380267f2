import os

# Tests run side by side, and so do their ranks, which must meet on loopback.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.pop("PREFLIGHT", None)
