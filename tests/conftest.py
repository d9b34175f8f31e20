import os

# The tests' processes outnumber the cores, and torch's idle threads would spin. It is set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# transformers would ask the Hub for kernels.
os.environ["USE_HUB_KERNELS"] = "0"
