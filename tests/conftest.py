import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The networks in tests are tiny, and more threads would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
