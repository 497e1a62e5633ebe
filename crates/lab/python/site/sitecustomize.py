"""Python imports this as each Neutron server starts, and in tests as each stock agent does."""

import gc

# By default the servers spend a quarter of their time looking for cycles.
gc.set_threshold(100_000, 10, 100)
