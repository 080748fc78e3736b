# DART: six ways to collect the same number of demonstrations, on three tasks.
# With so few, behavior cloning without noise succeeds in about half its episodes, as in the paper.
dart:
  tasks: [narrow-gap, slalom, crowd]
  demos: 5
  noisy_demos: 15
  steps: 600
  episodes: 300
