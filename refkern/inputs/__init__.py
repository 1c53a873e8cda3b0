"""From what the user gives, or from nothing, to the arrays that a graph expects."""
