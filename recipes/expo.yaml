# The EXPO family: on a static task, and among pedestrians with a high-latency base policy.
expo: {}
