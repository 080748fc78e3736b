# Closed-loop missions with the models of the world recipe. To use a finished run's checkpoints:
#   foresight run drive trained=runs/world-seed0
extends: world
world_study: null
drive: {missions: 600}
