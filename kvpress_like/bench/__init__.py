"""`kvpress-like bench`.

`baselines`, `meter`, `models` and `peer` also run in kvpress's environment, so they import nothing from above.
"""
