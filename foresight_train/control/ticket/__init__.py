"""Golden Ticket: one constant initial noise for a frozen policy."""
