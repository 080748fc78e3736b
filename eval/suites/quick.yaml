# A first look: greedy answers on 100 test scenes.
max_scenes: 100
