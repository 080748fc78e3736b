# Distance against refinement rounds, with greedy answers.
refinements: 4
