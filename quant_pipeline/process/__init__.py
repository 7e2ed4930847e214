"""What runs beside a step: child processes and background chores."""
