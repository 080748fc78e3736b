# Does the gain come from the critique, or from more samples? It needs --reward.
refinements: 2
sampling: {temperature: 1}
controls: [resample, best-of-n, shuffled, empty, oracle]
