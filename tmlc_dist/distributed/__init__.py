"""Runs the lower layers on Ray Data, Train, Tune and Serve. No other package imports Ray."""

import os

# Ray reads these when it is imported.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a preempted node is recovered like a lost one
os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # the default is 20 attempts of 40 s each
else:
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # a private cluster binds to 127.0.0.1
