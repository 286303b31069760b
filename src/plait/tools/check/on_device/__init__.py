"""`plait check --on-device`: the twin on the run's devices, within what its precision costs the stock twin."""
