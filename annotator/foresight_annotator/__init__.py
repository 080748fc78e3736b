"""The web app in which annotators rank candidate plans."""

import os

# Disable Gradio's telemetry and version check, which would access the network.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
