# Golden Ticket: one policy from a few demonstrations of six tasks, and a ticket for each task.
ticket:
  tasks: [gap, narrow-gap, slippery-gap, detour, slalom, crowd]
  base: {demos: 10}
